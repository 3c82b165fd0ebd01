"""Decide whether a source's macros and conditions mean the same when a PCH reads some of its headers first.

A textual scan accepts most sources. The preprocessor runs only for a possible macro conflict, because most conflicting
definitions in the text are in a branch for another platform.
"""

from __future__ import annotations

import os
import re
from functools import cached_property

from torchforge.runtime.files import read_bytes_or_empty
from torchforge.runtime.launcher.invocation import capture_output
from torchforge.runtime.launcher.pch.include_tree import IncludeTree
from torchforge.runtime.launcher.pch.macro_scan import HeaderScan, scan_preamble
from torchforge.runtime.launcher.pch.preprocessed import decode_marker_path, is_toolchain_header
from torchforge.runtime.launcher.pch.store import ASSERTION_MACRO_PREFIX

_LINE_MARKER_OR_MACRO_DIRECTIVE = re.compile(rb'\n#(?: \d+ "(.+)"|(define|undef) (\w+))')
_DEFINITION = re.compile(rb"\n#define (\w+)(.*)")
_IDENTIFIER = re.compile(rb"[A-Za-z_]\w*")
# The C library evaluates these once, in features.h. PyTorch's python_headers.h redefines them later for Python.h.
_FEATURE_TEST_MACROS = (b"_POSIX_C_SOURCE", b"_XOPEN_SOURCE")


class _Directive:
    """A line marker, `#define` or `#undef` in the preprocessor's output."""

    __slots__ = ("is_define", "macro", "path")

    def __init__(self, path: str, macro: bytes, is_define: bool) -> None:
        self.path = path
        """The file that is being read. It starts with `<` for built-in and command-line definitions."""
        self.macro = macro
        """Empty for a line marker."""
        self.is_define = is_define


class IncludeOrderChecker:
    def __init__(self, includes: IncludeTree, command: list[str]) -> None:
        """`command` is the compiler, its flags and the source that `includes` describes."""
        self._includes = includes
        self._command = command
        self._macro_tests: dict[tuple[str, bytes], bool] = {}
        self._dependent_macros: dict[bytes, set[bytes]] = {}

    def can_include_first(self, headers: frozenset[str], scans: list[HeaderScan]) -> bool:
        """Return whether `headers`, which `scans` describe, can move ahead of the checkout files that precede them."""
        includes = self._includes
        modified_macros: set[bytes] = set()
        macros_tested_before_definition: set[bytes] = set()
        conflicting_macros: set[bytes] = set()
        for path in self._get_preceding_files(headers):
            preamble = scan_preamble(path)
            if preamble.enclosed_path_suffixes:
                enclosed_headers = includes.get_transitive_includes(path, tuple(preamble.enclosed_path_suffixes))
                # The compiler's own C headers, such as stddef.h, are often included inside `extern "C"`.
                if any("/lib/clang/" not in header for header in headers & enclosed_headers):
                    return False
            modified_macros.update(
                name for name in preamble.modified_macros if not name.startswith(ASSERTION_MACRO_PREFIX.encode())
            )
            for scan in scans:
                conflicting_macros.update(name for name in preamble.undefined_macros if name in scan.headers_by_macro)
            for name in preamble.tested_macros:
                defining_headers = [header for scan in scans for header in scan.headers_by_macro.get(name, ())]
                if defining_headers and includes.get_headers_read_until_end_of(path).isdisjoint(defining_headers):
                    macros_tested_before_definition.add(name)

        if macros_tested_before_definition and self._is_modified_by_headers(macros_tested_before_definition, headers):
            return False
        if modified_macros:
            for scan in scans:
                conflicting_macros.update(modified_macros.intersection(scan.input_identifiers.split()))
        return not conflicting_macros or not self._is_modified_before_headers(conflicting_macros, headers)

    def _get_preceding_files(self, headers: frozenset[str]) -> list[str]:
        """Return the checkout's other files that the preprocessor opens before the last of `headers`."""
        dependencies = self._includes.dependencies
        last_index = max(index for index, path in enumerate(dependencies) if path in headers)
        checkout_prefix = os.environ["FORGE_PRECOMPILE"] + "/"
        return [
            path
            for path in dependencies[:last_index]
            if path not in headers and (not path.startswith("/") or path.startswith(checkout_prefix))
        ]

    def _is_modified_by_headers(self, macros: set[bytes], headers: frozenset[str]) -> bool:
        """Return whether an active directive in `headers` defines or undefines one of `macros`."""
        if self._directives is None:
            return True
        return any(directive.macro in macros and directive.path in headers for directive in self._directives)

    def _is_modified_before_headers(self, macros: set[bytes], headers: frozenset[str]) -> bool:
        """Return whether another file modifies one of `macros` before `headers` are read, or before they define it."""
        if self._directives is None:
            return True
        # For each macro that `headers` or the command line define: whether another file had modified it earlier.
        defined_by_headers: dict[bytes, bool] = {}
        # For each macro that another file has modified: whether that modification is still in effect.
        modified_by_other_files: dict[bytes, bool] = {}
        has_read_features = False
        for directive in self._directives:
            is_in_headers = directive.path in headers
            if is_in_headers and any(
                is_modified and self._can_test_macro(directive.path, macro)
                for macro, is_modified in modified_by_other_files.items()
            ):
                return True
            if directive.path.endswith("/features.h") and not directive.macro:
                has_read_features = True
            macro = directive.macro
            if has_read_features and macro in _FEATURE_TEST_MACROS:
                continue
            if macro not in macros:
                continue
            if not is_in_headers and not directive.path.startswith("<"):
                # An `#undef` has no lasting effect if the macro was temporary or was never defined.
                modified_by_other_files[macro] = directive.is_define or macro in defined_by_headers
            elif modified_by_other_files.get(macro):
                return True
            elif directive.is_define:
                defined_by_headers[macro] = macro in modified_by_other_files
            else:
                defined_by_headers.pop(macro, None)
        return any(defined_by_headers.values())

    def _can_test_macro(self, header: str, macro: bytes) -> bool:
        """Return whether a condition in `header` can depend on `macro`.

        `declaration_order` detects an effect on the header's code, except in a toolchain header.
        """
        if (header, macro) not in self._macro_tests:
            if macro not in self._dependent_macros:
                self._dependent_macros[macro] = self._find_dependent_macros(macro)
            if is_toolchain_header(header):
                names = _IDENTIFIER.findall(read_bytes_or_empty(header))
            else:
                names = scan_preamble(header).tested_macros
            self._macro_tests[header, macro] = not self._dependent_macros[macro].isdisjoint(names)
        return self._macro_tests[header, macro]

    def _find_dependent_macros(self, macro: bytes) -> set[bytes]:
        """Return `macro` and the macros whose expansion can contain it."""
        macros = {macro}
        pending = [macro]
        while pending:
            users = self._users_by_identifier.get(pending.pop(), set()) - macros
            macros |= users
            pending += users
        return macros

    @cached_property
    def _users_by_identifier(self) -> dict[bytes, set[bytes]]:
        """The macros that have each identifier in a definition."""
        users: dict[bytes, set[bytes]] = {}
        for macro, body in _DEFINITION.findall(self._output or b""):
            for identifier in _IDENTIFIER.findall(body):
                users.setdefault(identifier, set()).add(macro)
        return users

    @cached_property
    def _output(self) -> bytes | None:
        return capture_output([*self._command, "-E", "-dD"])

    @cached_property
    def _directives(self) -> list[_Directive] | None:
        """The directives of the preprocessed source in order, or None if the preprocessor fails."""
        if self._output is None:
            return None
        directives = []
        current_path = ""
        for escaped_path, keyword, macro in _LINE_MARKER_OR_MACRO_DIRECTIVE.findall(self._output):
            if escaped_path:
                current_path = decode_marker_path(escaped_path)
            directives.append(_Directive(current_path, macro, keyword == b"define"))
        return directives
