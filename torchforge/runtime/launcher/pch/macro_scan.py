"""Scan files for preprocessor directives without evaluating conditions, so every result is an over-approximation."""

from __future__ import annotations

import functools
import os
import re

from torchforge.runtime.files import read_bytes_or_empty
from torchforge.runtime.launcher.pch.include_tree import SOURCE_SUFFIXES

_DEFINE_OR_UNDEF = re.compile(rb"#[ \t]*(?:define|undef)[ \t]+(\w+)")
_UNDEF = re.compile(rb"#[ \t]*undef[ \t]+(\w+)")
_DEFINE_WITH_BODY = re.compile(rb"#[ \t]*define[ \t]+(\w+)(.*)")
_CONDITION = re.compile(rb"#[ \t]*(?:el)?if.*")
_IDENTIFIER = re.compile(rb"[A-Za-z_]\w*")
_UNCALLED_IDENTIFIER = re.compile(rb"\b[A-Za-z_]\w*\b(?!\()")
_STRING_OR_COMMENT = re.compile(rb'"(?:[^"\\\n]|\\.)*"|//.*|/\*[\s\S]*?\*/')
_INCLUDE = re.compile(rb'#[ \t]*include[ \t]*(?:[<"](?:\.\./)*([^>"\n]+)[>"])?')
_HAS_INCLUDE = re.compile(rb'__has_include(?:_next)?\s*\(\s*[<"](?:\.\./)*([^>"\n]+)')
_CODE_GENERATION_PRAGMA = re.compile(rb"#[ \t]*pragma[ \t]+(?!warning|message|comment|omp|unroll|\w+ +diagnostic)")
# Headers define these only for a compiler that lacks them.
_BUILT_IN_MACRO_PREFIXES = (b"__has_", b"__is_", b"_Pragma")


class HeaderScan:
    """The macro usage of a set of headers. The fields are stored by name in a PCH's `.macros` file."""

    def __init__(
        self,
        input_identifiers: bytes,
        headers_by_macro: dict[bytes, list[str]],
        probed_path_suffixes: list[str],
        ambiguous_macros: list[bytes],
    ) -> None:
        self.input_identifiers = input_identifiers
        """The identifiers that the headers test, or use without defining. One space-separated string loads fastest."""
        self.headers_by_macro = headers_by_macro
        """The headers that define or undefine each macro."""
        self.probed_path_suffixes = probed_path_suffixes
        """The operands of `__has_include`, each with a leading slash."""
        self.ambiguous_macros = ambiguous_macros
        """The function-like and self-referential macros, whose names a declaration can also have."""


class PreambleScan:
    """The directives of one file that can affect the headers that are read after them."""

    def __init__(self, path: str) -> None:
        content = read_bytes_or_empty(path)
        is_source = path.endswith(SOURCE_SUFFIXES)
        include_directives = list(_INCLUDE.finditer(content))
        if include_directives and is_source:
            content = content[: include_directives[-1].start()]
        self.modified_macros = _find_modified_macros(content)
        self.undefined_macros = _UNDEF.findall(content)
        self.tested_macros = _find_tested_macros(content.replace(b"\\\n", b" "))
        self.enclosed_path_suffixes: list[str] = []
        """The includes inside braces, as of `extern "C"`, or after a pragma in a source, such as `#pragma pack`.

        Each name has a leading slash. A computed include is "", which is a suffix of every path.
        """
        offset = 0
        brace_depth = 0
        follows_pragma = False
        for directive in include_directives:
            code = _STRING_OR_COMMENT.sub(b"", content[offset : directive.start()])
            offset = directive.end()
            brace_depth += code.count(b"{") - code.count(b"}")
            if is_source and _CODE_GENERATION_PRAGMA.search(code):
                follows_pragma = True
            if brace_depth > 0 or follows_pragma:
                self.enclosed_path_suffixes.append(f"/{os.fsdecode(directive[1])}" if directive[1] else "")


@functools.cache
def scan_preamble(path: str) -> PreambleScan:
    return PreambleScan(path)


@functools.cache
def scan_headers(headers: frozenset[str]) -> HeaderScan:
    contents_by_path = {path: read_bytes_or_empty(path).replace(b"\\\n", b" ") for path in sorted(headers)}
    headers_by_macro: dict[bytes, list[str]] = {}
    for path, content in contents_by_path.items():
        for name in set(_find_modified_macros(content)):
            headers_by_macro.setdefault(name, []).append(path)

    combined_content = b"\n".join(contents_by_path.values())
    probed_names = set(_HAS_INCLUDE.findall(combined_content))
    code = _STRING_OR_COMMENT.sub(b" ", combined_content)
    definitions = _DEFINE_WITH_BODY.findall(code)
    used_identifiers = set(_IDENTIFIER.findall(_DEFINE_WITH_BODY.sub(b"", code)))
    # A macro body can call a macro that is defined later. An expansion before that definition would not compile.
    for _, body in definitions:
        parameters = _IDENTIFIER.findall(body.partition(b")")[0]) if body.startswith(b"(") else ()
        used_identifiers.update(set(_UNCALLED_IDENTIFIER.findall(body)).difference(parameters))
    ambiguous_macros = {
        name for name, body in definitions if name in headers_by_macro and (body.startswith(b"(") or name in body)
    }
    return HeaderScan(
        input_identifiers=b" ".join(used_identifiers.difference(headers_by_macro).union(_find_tested_macros(code))),
        headers_by_macro=headers_by_macro,
        probed_path_suffixes=[f"/{name.decode(errors='replace')}" for name in probed_names],
        ambiguous_macros=sorted(ambiguous_macros),
    )


def _find_modified_macros(content: bytes) -> list[bytes]:
    return [name for name in _DEFINE_OR_UNDEF.findall(content) if not name.startswith(_BUILT_IN_MACRO_PREFIXES)]


def _find_tested_macros(content: bytes) -> list[bytes]:
    return _IDENTIFIER.findall(b" ".join(_CONDITION.findall(content)))
