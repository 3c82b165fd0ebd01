"""Read and write `.forge/sync.json`, which holds the state before the last sync for `--continue` and `--undo`."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torchforge.common.errors import ForgeError
from torchforge.runtime.files import read_text_or_empty, remove_files, write_if_changed
from torchforge.runtime.workspace import get_forge_directory

BEFORE_SYNC_REF = "refs/forge/before-sync"
BEFORE_UNDO_REF = "refs/forge/before-undo"
_FORMAT_VERSION = 2
_FIELD_BY_STORED_KEY = {
    "python": "python_executable",
    "version": "previous_version",
    "base": "previous_base",
    "index": "index_url",
    "branch": "branch",
    "head": "previous_head",
    "remote": "remote",
    "fork": "fork_point",
    "stash": "stash",
    "onto": "onto",
    "is_finished": "is_finished",
    "rebased_head": "rebased_head",
}
_PENDING_REBASE_KEY = "pending_rebase"


@dataclass(frozen=True)
class PendingRebase:
    """A rebase of the commits `start..head` onto `onto`. The field names are the stored keys."""

    branch: str
    head: str
    start: str
    onto: str
    stash: str
    """The index and the files that a rollback restores. Empty for a clean checkout of `head`."""
    rollback_stash: str = ""
    """The state that a rollback has started to replace. Empty until then."""


@dataclass(frozen=True)
class SyncRecord:
    python_executable: str
    previous_version: str
    """The version of torch that the sync replaced. Empty if none was installed."""
    previous_base: str
    """The value of `--base` that was configured for that version."""
    index_url: str
    """The custom index that the sync used. Empty if there was none, or if its URL contains a password."""
    branch: str
    """Empty if HEAD was detached."""
    previous_head: str
    remote: str
    fork_point: str
    """The commit at which `previous_head` forked from upstream."""
    stash: str
    """The stash commit of the uncommitted changes. Empty if there were none."""
    onto: str = ""
    """The target of the rebase. Empty until the rebase is about to start."""
    is_finished: bool = False
    rebased_head: str = ""
    """The result of the rebase. Empty unless forge saw it finish."""
    pending_rebase: PendingRebase | None = None
    """Set while a sync or an undo modifies the working tree, and therefore after an interruption."""
    is_stash_current: bool = True
    """False for format 1, in which `stash` lacks the edits made during the download. It is not stored."""

    def to_json(self) -> dict[str, Any]:
        document = {key: getattr(self, field) for key, field in _FIELD_BY_STORED_KEY.items()}
        if self.pending_rebase:
            document[_PENDING_REBASE_KEY] = asdict(self.pending_rebase)
        return document

    @classmethod
    def from_json(cls, document: Mapping[str, Any], format_version: int) -> SyncRecord:
        """Raise KeyError or TypeError if `document` has an unknown key, a missing key or a value of another type."""
        values = dict(document)
        rebase_values = values.pop(_PENDING_REBASE_KEY, {})
        for key, value in (*values.items(), *rebase_values.items()):
            if not isinstance(value, bool if key == "is_finished" else str):
                raise TypeError(f"The value of {key!r} has the wrong type: {value!r}")
        return cls(
            **{_FIELD_BY_STORED_KEY[key]: value for key, value in values.items()},
            pending_rebase=PendingRebase(**rebase_values) if rebase_values else None,
            is_stash_current=format_version > 1,
        )


def save_record(root: Path, record: SyncRecord) -> None:
    # A first sync can stop at a conflict before any configure has made git ignore this directory.
    write_if_changed(get_forge_directory(root) / ".gitignore", "*\n")
    document = {"format": _FORMAT_VERSION, **record.to_json()}
    write_if_changed(_get_record_path(root), json.dumps(document, indent=1) + "\n")


def delete_record(root: Path) -> None:
    remove_files(_get_record_path(root))


def load_record(root: Path) -> SyncRecord | None:
    """Return the record, or None if it is missing or corrupt. Raise ForgeError if a newer forge wrote it."""
    path = _get_record_path(root)
    try:
        document = json.loads(read_text_or_empty(path))
        format_version = document.pop("format")
        if format_version > _FORMAT_VERSION:
            cause = f"{path} has format version {format_version}, and this forge reads version {_FORMAT_VERSION}."
            raise ForgeError("newer-format", cause, fix="Upgrade forge.")
        return SyncRecord.from_json(document, format_version)
    except AttributeError, KeyError, TypeError, ValueError:
        return None


def require_record(root: Path) -> SyncRecord:
    record = load_record(root)
    if record is None:
        raise ForgeError(
            "no-sync",
            f"forge has no record of a sync: {_get_record_path(root)} is missing or corrupt.",
            fix=f"`git reflog {BEFORE_SYNC_REF}` lists the state of the branch before each sync.",
        )
    return record


def _get_record_path(root: Path) -> Path:
    return get_forge_directory(root) / "sync.json"
