"""The preprocessor's output, divided by the file that each part comes from."""

from __future__ import annotations

import os
import re
import zlib
from functools import cached_property

from torchforge.runtime.launcher.pch.include_tree import normalize_path

_LINE_MARKER = re.compile(rb'\n# \d+ "(.*)".*')
_ESCAPE_SEQUENCE = re.compile(rb"\\([0-7]{3}|.)")
_MACRO_DIRECTIVE = re.compile(rb"\n#(define|undef) (\w+)(.*)")
_IGNORED_PRAGMA = re.compile(
    rb"\n *#pragma +(?:(?:GCC|clang) +(?:diagnostic|system_header|warning)|warning|message|once|(?:push|pop)_macro).*"
)
# The value of `__FILE__` depends on the `#include` by which a header was first reached.
_HEADER_PATH_LITERAL = re.compile(rb'"[^"\n]*\.h(?:pp)?"')
_TOOLCHAIN_DIRECTORIES = ("/usr/include/", "/include/c++/", "/lib/clang/", "/lib/gcc/")
_LIBRARY_DIRECTORIES = ("/include/pybind11/", "/include/fmt/")


class PreprocessedText:
    def __init__(self, output: bytes) -> None:
        """`output` is the compiler's output for `-E`, with line markers and without macro definitions."""
        self.sequence: list[str] = []
        """The file of each run of tokens, in order. A file appears again where it continues after an `#include`."""
        parts_by_path: dict[str, list[bytes]] = {}
        paths_by_marker: dict[bytes, str] = {}
        _, *fields = _LINE_MARKER.split(b"\n" + output)
        for marker, part in zip(fields[::2], fields[1::2]):
            text = _IGNORED_PRAGMA.sub(b"", part) if b"#pragma" in part else part
            if not text or text.isspace():
                continue
            if marker not in paths_by_marker:
                paths_by_marker[marker] = decode_marker_path(marker)
            path = paths_by_marker[marker]
            parts_by_path.setdefault(path, []).append(text)
            if not self.sequence or self.sequence[-1] != path:
                self.sequence.append(path)
        self.texts = {path: b"".join(parts) for path, parts in parts_by_path.items()}

    @cached_property
    def checksums(self) -> dict[str, int]:
        """A checksum of the tokens of each file."""
        checksums = {}
        for path, text in self.texts.items():
            content = _HEADER_PATH_LITERAL.sub(b"", text) if b'.h"' in text or b'.hpp"' in text else text
            content = content.translate(None, b" \t\n")
            checksums[path] = zlib.crc32(content) << 32 | zlib.adler32(content)
        return checksums


class PchContent:
    """What the compiler has read after a chain of PCHs. The fields are stored by name in a PCH's `.content` file."""

    def __init__(self, sequence: list[str], checksums: dict[str, int], macro_uses: bytes) -> None:
        self.sequence = sequence
        self.checksums = checksums
        self.macro_uses = macro_uses
        """The defined macros, separated by spaces. A function-like macro is followed by `(`."""

    @classmethod
    def from_output(cls, output: bytes) -> PchContent:
        """Parse the compiler's output for `-E -dD`."""
        uses_by_macro: dict[bytes, bytes] = {}
        for keyword, name, definition in _MACRO_DIRECTIVE.findall(output):
            if keyword == b"undef" or definition.strip() == name:
                uses_by_macro.pop(name, None)
            else:
                uses_by_macro[name] = name + b"(" if definition.startswith(b"(") else name
        text = PreprocessedText(_MACRO_DIRECTIVE.sub(b"", output))
        return cls(text.sequence, text.checksums, b" ".join(uses_by_macro.values()))


def is_toolchain_header(path: str) -> bool:
    """Return whether `path` belongs to the compiler or to the system, whose headers can be included in any order."""
    return any(directory in path for directory in _TOOLCHAIN_DIRECTORIES)


def is_library_header(path: str) -> bool:
    """Return whether `path` belongs to a library whose lookups do not depend on the headers that precede it."""
    return any(directory in path for directory in _LIBRARY_DIRECTORIES)


def decode_marker_path(escaped_path: bytes) -> str:
    """Return the normalized path for the string in a line marker."""
    return normalize_path(os.fsdecode(_ESCAPE_SEQUENCE.sub(_decode_escape_sequence, escaped_path)))


def _decode_escape_sequence(match: re.Match[bytes]) -> bytes:
    is_octal = len(match[1]) == 3
    if is_octal:
        return bytes([int(match[1], 8)])
    return match[1]
