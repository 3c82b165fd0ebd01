"""One view of the checkout's files and the generated files, in their current and base (wheel) versions.

A generated file has the path that it would have in the checkout, such as `aten/src/ATen/ops/add.h`.
"""

from __future__ import annotations

import os
import time
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from torchforge.backends.overlay.engine import history, naming, torch_layout
from torchforge.backends.overlay.engine.cache import get_or_compute
from torchforge.backends.overlay.engine.config import OverlayConfig
from torchforge.backends.overlay.engine.syntax.outline import Outline, parse_outline
from torchforge.backends.overlay.engine.wheel import Wheel
from torchforge.common.files import read_text_if_readable

# git's status letters.
ADDED = "A"
DELETED = "D"
MODIFIED = "M"

_BYTE_ORDER_MARK = "\ufeff"


class GeneratedFile(NamedTuple):
    """The locations of a generated file's versions. None means that the generator does not write that version."""

    base: Path | None
    current: Path | None


class SourceTree:
    def __init__(self, config: OverlayConfig, wheel: Wheel) -> None:
        self.config = config
        self.wheel = wheel
        self.generated_files: dict[str, GeneratedFile] = {}
        """The output of the generators that have run, except for headers that are identical to the wheel's."""
        self._outlines: dict[tuple[str, bool], Outline] = {}
        self._creation_time_ns = time.time_ns()

    @cached_property
    def differences(self) -> dict[str, str]:
        """ADDED, DELETED or MODIFIED for each path that differs from the base commit, except build outputs."""
        statuses = {}
        for path, status in history.list_changed_files(
            self.config.root, self.config.base_commit, self.config.work_directory
        ).items():
            if status not in (ADDED, DELETED):
                statuses[path] = MODIFIED
            elif status == DELETED or not self._is_source_build_output(path):
                statuses[path] = status
        return statuses

    @cached_property
    def base_files(self) -> set[str]:
        return get_or_compute(
            self.config, "files", lambda: set(history.list_blob_hashes(self.config.root, self.config.base_commit))
        )

    @cached_property
    def wheel_generated_headers(self) -> set[str]:
        """The headers that the wheel's build generated or configured, even if the checkout has a placeholder."""

        def find_generated_headers() -> set[str]:
            shipped_headers = set(filter(None, map(naming.get_header_source_path, self.wheel.list_files())))
            return shipped_headers - self.base_files.difference(torch_layout.SHIPPED_CONFIGURED_HEADERS)

        return get_or_compute(self.config, "made", find_generated_headers)

    def get_location(self, path: str) -> Path:
        """Return the file that holds the current version of `path`. It does not exist if `path` was deleted."""
        if path in self.generated_files:
            return self.generated_files[path].current or self.config.work_directory / "absent"
        if path in self.wheel_generated_headers:
            return self.wheel.site_packages / naming.get_shipped_path(path)
        return self.config.root / path

    def get_base_location(self, path: str) -> Path:
        """Return the file that holds the wheel's version of the generated file `path`. It may not exist."""
        if path in self.generated_files:
            return self.generated_files[path].base or self.config.work_directory / "absent"
        return self.get_location(path)

    def read_current_text(self, path: str) -> str:
        """Return the current text of `path`, or "" if it does not exist."""
        return read_text_if_readable(self.get_location(path))

    def read_base_text(self, path: str) -> str:
        """Return the text of `path` in the wheel's build, or "" if it is new."""
        if path in self.generated_files:
            base_file = self.generated_files[path].base
            if base_file is None:
                return ""
            return read_text_if_readable(base_file)
        if path not in self.differences:
            return self.read_current_text(path)
        if self.differences[path] == ADDED:
            return ""
        return history.read_file_at_commit(self.config.root, self.config.base_commit, path).removeprefix(
            _BYTE_ORDER_MARK
        )

    def get_outline(self, path: str, *, in_base: bool = False) -> Outline:
        """Return the parsed outline of the current version of `path`, or of its base version if `in_base` is true."""
        key = (path, in_base)
        if key not in self._outlines:
            text = self.read_base_text(path) if in_base else self.read_current_text(path)
            self._outlines[key] = parse_outline(text)
        return self._outlines[key]

    def has_concurrent_edits(self) -> bool:
        """Return whether a file that `differences` omits was written or deleted after this object was created."""
        for path in self.base_files.difference(self.differences):
            location = f"{self.config.root}/{path}"
            # A deletion changes the nearest directory that remains.
            while not os.path.lexists(location):
                location = os.path.dirname(location)
            if os.lstat(location).st_ctime_ns >= self._creation_time_ns:
                return True
        return False

    def has_absent_files(self) -> bool:
        """Return whether a file that `differences` omits does not exist, as in a sparse checkout."""
        unchanged_paths = self.base_files.difference(self.differences)
        return not all(os.path.lexists(f"{self.config.root}/{path}") for path in unchanged_paths)

    def add_generated_files(self, files: dict[str, GeneratedFile]) -> None:
        self.generated_files |= files
        for path in files:
            self._outlines.pop((path, False), None)
            self._outlines.pop((path, True), None)

    def _is_source_build_output(self, path: str) -> bool:
        return bool(torch_layout.IN_TREE_BUILD_OUTPUT.search(path)) or path in self.wheel_generated_headers
