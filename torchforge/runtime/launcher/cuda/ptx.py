"""Parse the top level of the PTX that cicc writes, and write PTX that has only some of its kernels."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torchforge.runtime.graph_search import compute_closure

_STATEMENT_START = re.compile(rb"(?:\s+|//[^\n]*)*")
_HEADER_DIRECTIVE = re.compile(rb"\.(?:version|target|address_size)\b[^\n]*")
_FILE_DIRECTIVE = re.compile(rb"\.file\b[^\n]*")
_STRING_SECTION = re.compile(rb"\.section\s+\.debug_str\s*\{([^}]*)\}")
_FUNCTION_HEAD = re.compile(
    rb"(?:\.(?P<linkage>visible|weak|extern)\s+)?\.(?P<kind>entry|func)\s+(?:\([^)]*\)\s*)?(?P<name>[\w$]+)[^;{]*[;{]"
)
_VARIABLE = re.compile(
    rb"(?:\.(?:visible|weak|extern)\s+)?\.(?P<space>global|const|shared)\s+(?:\.align\s+\d+\s+)?"
    rb"\.[busf](?P<bits>\d+)\s+(?P<name>[\w$]+)(?:\[(?P<count>\d*)\])?(?:\s*=(?P<initializer>[^;]*))?;"
)
_STRING_LABEL_PREFIX = b"$L__info_string"
_STRING_LABEL = re.compile(rb"\$L__info_string(\d+)")
# These comments count the calls of the whole file, so one kernel's edit would change the text of the next.
_CALL_NUMBER_COMMENT = re.compile(rb"// callseq [^\n]*")
_IDENTIFIER_BYTES = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_$%.")
_SEPARATORS_TO_SPACES = bytes(byte if byte in _IDENTIFIER_BYTES else ord(" ") for byte in range(256))


class UnsupportedPtxError(Exception):
    """The PTX has a statement that this parser does not know, such as full debug information or a managed variable."""


class Statement(NamedTuple):
    symbol_name: bytes
    """The function or variable that the statement declares or defines, or no bytes for a directive."""
    text: bytes


class Variable(NamedTuple):
    space: bytes
    size: int
    initializer: bytes


class PtxFile:
    def __init__(self, text: bytes) -> None:
        """Raise UnsupportedPtxError if `text` cannot be parsed."""
        self.kernels: dict[bytes, bytes] = {}
        """The definition of each kernel by name, in the order of the file."""
        self.variables: dict[bytes, Variable] = {}
        self.external_functions: set[bytes] = set()
        self._definitions: dict[bytes, bytes] = {}
        self._statements: list[Statement] = []
        self._strings_by_number: dict[bytes, bytes] = {}
        position = _skip_comments(text, 0)
        while position < len(text):
            position = _skip_comments(text, self._parse_statement(text, position))
        self._symbols = {*self._definitions, *self.variables, *self.external_functions}
        self._references = {name: self.find_symbols(body) - {name} for name, body in self._definitions.items()}

    def find_symbols(self, text: bytes) -> set[bytes]:
        """Return the functions and variables of this file that `text` names."""
        return self._symbols.intersection(text.translate(_SEPARATORS_TO_SPACES).split())

    def find_reachable_symbols(self, function_names: Iterable[bytes]) -> set[bytes]:
        """Return `function_names` and every function and variable that they use, directly or not."""
        return compute_closure(self._references, function_names)

    def list_external_calls(self, kernel_name: bytes) -> tuple[bytes, ...]:
        """Return the external functions, such as `vprintf`, that a kernel reaches, in the order of their first call."""
        called = self.find_reachable_symbols([kernel_name]) & self.external_functions
        return tuple(sorted(called, key=lambda name: (self.kernels[kernel_name].find(name), name)))

    def extract_kernels(self, kernel_names: Sequence[bytes], *, keep_unused_variables: bool) -> bytes:
        """Return PTX with the functions and variables that `kernel_names` use, and those kernels in that order."""
        reachable = self.find_reachable_symbols(kernel_names)
        if keep_unused_variables:
            reachable.update(self.variables)
        parts = [
            statement.text
            for statement in self._statements
            if not statement.symbol_name or statement.symbol_name in reachable
        ]
        parts += [self.kernels[name] for name in kernel_names]
        return self._append_strings(_CALL_NUMBER_COMMENT.sub(b"", b"\n".join(parts))) + b"\n"

    def _append_strings(self, text: bytes) -> bytes:
        """Return `text` with the names of the inlined functions that its line information uses, numbered from 0."""
        parts = _STRING_LABEL.split(text)
        old_numbers = parts[1::2]
        labels = {old: b"%s%d" % (_STRING_LABEL_PREFIX, new) for new, old in enumerate(dict.fromkeys(old_numbers))}
        if not labels:
            return text
        parts[1::2] = map(labels.__getitem__, old_numbers)
        strings = [label + self._strings_by_number[number] for number, label in labels.items()]
        return b"".join([*parts, b"\n.section .debug_str\n{\n", *strings, b"}"])

    def _parse_statement(self, text: bytes, start: int) -> int:
        """Record the statement at the offset `start` and return the offset of its end."""
        match = _FUNCTION_HEAD.match(text, start)
        if match:
            return self._parse_function(text, match)
        match = _STRING_SECTION.match(text, start)
        if match:
            parts = _STRING_LABEL.split(match[1])
            self._strings_by_number = {number: data.rstrip() + b"\n" for number, data in zip(parts[1::2], parts[2::2])}
            return match.end()
        match = _VARIABLE.match(text, start)
        if match:
            size = int(match["bits"]) // 8 * int(match["count"] or 1)
            self.variables[match["name"]] = Variable(match["space"], size, match["initializer"] or b"")
        else:
            match = _HEADER_DIRECTIVE.match(text, start) or _FILE_DIRECTIVE.match(text, start)
        if not match:
            raise UnsupportedPtxError(text[start : start + 80])
        self._statements.append(Statement(match.groupdict().get("name", b""), match[0]))
        return match.end()

    def _parse_function(self, text: bytes, head: re.Match[bytes]) -> int:
        name = head["name"]
        is_definition = head[0].endswith(b"{")
        end = _find_body_end(text, head.end()) if is_definition else head.end()
        statement = Statement(name, text[head.start() : end])
        if is_definition:
            self._definitions[name] = statement.text
        elif head["linkage"] == b"extern":
            self.external_functions.add(name)
        if is_definition and head["kind"] == b"entry":
            self.kernels[name] = statement.text
        else:
            self._statements.append(statement)
        return end


def _skip_comments(text: bytes, start: int) -> int:
    match = _STATEMENT_START.match(text, start)
    assert match
    return match.end()


def _find_body_end(text: bytes, start: int) -> int:
    """Return the offset after the brace that closes the function body which begins at `start`."""
    depth = 1
    while depth > 0:
        # Inline assembly can also have a closing brace at the start of a line.
        end = text.find(b"\n}", start) + 2
        if end < start:
            raise UnsupportedPtxError("a function body has no end")
        depth += text.count(b"{", start, end) - text.count(b"}", start, end)
        start = end
    return start
