"""Finds the headers that are missing for a third-party header, which a wheel often ships without its dependencies."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.syntax.conditions import Include, iter_includes
from torchforge.common.files import read_text_if_readable


class IndirectHeaderScanner:
    def __init__(
        self, directories: Sequence[str], macros: Mapping[str, str], is_missing: Callable[[str], bool]
    ) -> None:
        """Headers in `directories` are scanned. `is_missing` is asked about the names that none of them has."""
        self._directories = directories
        self._macros = macros
        self._is_missing = is_missing
        self._results: dict[str, str] = {}

    def find_missing_dependency(self, name: str) -> str:
        """Return a missing header that `#include <name>` leads to, or "" if there is none."""
        path = self._resolve_include(Include(name), "")
        return self._scan_file(path) if path else ""

    def _scan_file(self, path: str) -> str:
        if path not in self._results:
            self._results[path] = ""
            text = read_text_if_readable(Path(path))
            includes = [entry for entry in iter_includes(text, self._macros) if entry.is_active]
            self._results[path] = next(filter(None, (self._follow_include(entry, path) for entry in includes)), "")
        return self._results[path]

    def _follow_include(self, include: Include, includer: str) -> str:
        path = self._resolve_include(include, os.path.dirname(includer))
        if path:
            return self._scan_file(path)
        # A protobuf header has yet to be generated.
        name = torch_layout.PROTOBUF_RUNTIME_HEADER if include.name.endswith(".pb.h") else include.name
        return name if self._is_missing(name) else ""

    def _resolve_include(self, include: Include, includer_directory: str) -> str | None:
        directories = [includer_directory, *self._directories] if include.is_quoted else self._directories
        paths = (os.path.normpath(os.path.join(directory, include.name)) for directory in directories)
        return next(filter(os.path.isfile, paths), None)
