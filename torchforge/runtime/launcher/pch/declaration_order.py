"""Decide whether a source's declarations mean the same when a precompiled header changes the order of its files.

Two files can be swapped if neither looks up a name that the other declares, at most one has a dynamic initializer, and
neither has a pragma or a macro that applies to the other. Each header must also have the same tokens in both orders.
"""

from __future__ import annotations

import os
from collections.abc import Collection
from functools import cached_property
from typing import Any

from torchforge.runtime.disk_cache import load_or_compute
from torchforge.runtime.launcher.pch.include_tree import SOURCE_SUFFIXES
from torchforge.runtime.launcher.pch.name_lookup import NameIndex, Visibility
from torchforge.runtime.launcher.pch.name_scan import NameScan
from torchforge.runtime.launcher.pch.preprocessed import (
    PchContent,
    PreprocessedText,
    is_library_header,
    is_toolchain_header,
)

_SCAN_CACHE_KEY = "name-scan-3"


class DeclarationOrderChecker:
    """A set of files is an integer with one bit for each file of the source, in the order of their first tokens."""

    def __init__(self, text: PreprocessedText, cache_directory: str, unedited_headers: Collection[str] = ()) -> None:
        """`unedited_headers` are known to have the content that was compiled into the wheel."""
        self._text = text
        self._cache_directory = cache_directory
        self._bits = {path: 1 << index for index, path in enumerate(text.texts)}
        self._toolchain_files = sum(bit for path, bit in self._bits.items() if is_toolchain_header(path))
        self._library_files = sum(bit for path, bit in self._bits.items() if is_library_header(path))
        self._unedited_files = self._toolchain_files | self._library_files
        self._unedited_files |= sum(self._bits.get(path, 0) for path in unedited_headers)

    def find_conflict(
        self, headers: frozenset[str], content: PchContent, prebuilt_headers: frozenset[str] = frozenset()
    ) -> str | None:
        """Return a file that the PCH with `headers` and `content` reads too early for this source, or None.

        `prebuilt_headers` are those of the PCH that a source of the wheel includes with the same content and order.
        """
        text = self._text
        for path in dict.fromkeys((*text.sequence, *content.sequence)):
            is_precompiled = path in headers or path in content.checksums
            is_changed = is_precompiled and content.checksums.get(path) != text.checksums.get(path)
            if is_changed and not is_toolchain_header(path):
                return path

        # A declaration that several system headers have is only in the first, which can differ between the orders.
        sequence = [path for path in content.sequence if path in self._bits]
        sequence += [path for path in text.sequence if path in headers and path not in content.checksums]
        precompiled_files = sum(map(self._bits.__getitem__, set(sequence)))
        sequence += [path for path in text.sequence if not self._bits[path] & precompiled_files]
        pch_order = self._get_preceding_files(sequence)
        prebuilt_files = sum(self._bits.get(path, 0) for path in prebuilt_headers)
        macro_uses = frozenset(content.macro_uses.decode(errors="replace").split())
        for path, file in self._bits.items():
            plain_started, plain_ended = self._plain_order[path]
            pch_started, pch_ended = pch_order[path]
            moved_files = (plain_started ^ pch_started) | (plain_ended ^ pch_ended)
            if not moved_files or file & self._toolchain_files:
                continue
            is_precompiled = bool(file & precompiled_files)
            scan = self._scans[file]
            affects_other_files = scan["leaks_state"] or (scan["has_pragma"] and text.sequence.count(path) > 1)
            if affects_other_files or not (is_precompiled or macro_uses.isdisjoint(scan["macro_uses"].split())):
                conflicts = moved_files
            elif scan["has_dynamic_initializer"] and moved_files & self._initializing_files:
                conflicts = moved_files & self._initializing_files
            elif file & self._library_files:
                conflicts = 0
            else:
                reordered_files = precompiled_files if is_precompiled else 0
                related_files = prebuilt_files | self._unedited_files if file & prebuilt_files else 0
                visibility = Visibility(plain_started, pch_started, moved_files, reordered_files, related_files)
                conflicts = self._index.find_conflicting_files(file, visibility)
            if conflicts:
                later_file = max(conflicts & -conflicts, file)
                return list(self._bits)[later_file.bit_length() - 1]
        return None

    def predict_content(self, parent_content: PchContent, headers: frozenset[str]) -> PchContent:
        """Return the likely content of a PCH that adds `headers` to a parent, without running the preprocessor."""
        added_paths = [path for path in self._text.sequence if path in headers and path not in parent_content.checksums]
        checksums = {**parent_content.checksums, **{path: self._text.checksums[path] for path in added_paths}}
        return PchContent([*parent_content.sequence, *added_paths], checksums, parent_content.macro_uses)

    def _get_preceding_files(self, sequence: list[str]) -> dict[str, tuple[int, int]]:
        """Return for each file those that start before it ends, and those that end before it starts."""
        last_indexes = {path: index for index, path in enumerate(sequence)}
        started_files = 0
        ended_files = 0
        ended_before_start: dict[str, int] = {}
        preceding_files = {}
        for index, path in enumerate(sequence):
            started_files |= self._bits[path]
            ended_before_start.setdefault(path, ended_files)
            if index == last_indexes[path]:
                ended_files |= self._bits[path]
                preceding_files[path] = (started_files, ended_before_start[path])
        return preceding_files

    @cached_property
    def _plain_order(self) -> dict[str, tuple[int, int]]:
        return self._get_preceding_files(self._text.sequence)

    @cached_property
    def _index(self) -> NameIndex:
        return NameIndex(self._scans, self._toolchain_files)

    @cached_property
    def _initializing_files(self) -> int:
        return sum(file for file, scan in self._scans.items() if scan["has_dynamic_initializer"])

    @cached_property
    def _scans(self) -> dict[int, dict[str, Any]]:
        """The fields of each file's NameScan."""
        os.makedirs(self._cache_directory, exist_ok=True)
        return {file: self._load_scan(path) for path, file in self._bits.items()}

    def _load_scan(self, path: str) -> dict[str, Any]:
        text = self._text
        is_toolchain = is_toolchain_header(path)
        # No lookup can find the declarations of the source, unless some precede an `#include`.
        if path.endswith(SOURCE_SUFFIXES) and text.sequence.index(path) == len(text.sequence) - 1:
            return NameScan("", has_uses=False).get_fields()
        return load_or_compute(
            f"{self._cache_directory}/{text.checksums[path]:016x}",
            f"{_SCAN_CACHE_KEY} {is_toolchain}",
            lambda: NameScan(text.texts[path].decode(errors="replace"), has_uses=not is_toolchain).get_fields(),
        )
