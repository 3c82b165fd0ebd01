"""The files that the compiles of one object keep for the next."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from torchforge.runtime import disk_cache
from torchforge.runtime.digest import compute_json_digest
from torchforge.runtime.files import get_mtime_ns, read_text_or_empty, remove_files, write_atomically

_ROOT_DIRECTORY = "incremental"
_FORMAT = "reference 1"
_MAX_PREAMBLE_COUNT = 8


class Reference(NamedTuple):
    """The last whole compile of a source."""

    key: str
    """A digest of the command and its context."""
    flags: list[str]
    """The compiler and its options, without the source and the outputs."""
    source: str
    text: str
    preamble: str
    preamble_key: str
    """A digest of all inputs of the precompiled preamble."""
    header_signatures: dict[str, str]
    object_content: bytes


class IncrementalState:
    def __init__(self, work_directory: Path, object_path: str) -> None:
        """`object_path` is relative to `work_directory`."""
        self.directory = work_directory / _ROOT_DIRECTORY / compute_json_digest(object_path)

    def load_reference(self) -> Reference | None:
        fields = disk_cache.load_entry(self.directory / "reference", _FORMAT)
        return Reference(*fields) if fields else None

    def save_reference(self, reference: Reference) -> None:
        """Replace the reference. If that fails, as on a full disk, the earlier one remains valid."""
        with suppress(OSError):
            disk_cache.save_entry(self.directory / "reference", _FORMAT, tuple(reference))

    def get_preamble_path(self, reference: Reference) -> Path:
        return self.directory / f"{reference.preamble_key}.pch"

    def evict_preambles(self) -> None:
        """Make room for a preamble: delete this object's, and those of the least recently compiled objects."""
        remove_files(*self.directory.glob("*.pch*"), *self.directory.glob("*.failed"))
        paths = sorted(self.directory.parent.glob("*/*.pch"), key=lambda path: -get_mtime_ns(path.with_name("method")))
        remove_files(*paths[_MAX_PREAMBLE_COUNT - 1 :])

    def record_method(self, method: str) -> None:
        """Record how the object was compiled: `ordinary`, `reference`, `whole: REASON` or `partial: COUNT`."""
        with suppress(OSError):
            write_atomically(self.directory / "method", method)

    def read_method(self) -> str:
        return read_text_or_empty(self.directory / "method")
