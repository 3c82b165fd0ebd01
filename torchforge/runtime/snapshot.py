"""Change detection for files and directories, in the manner of git's index.

A file is *touched* if its signature (see `files.get_file_signature`) differs from the recorded one, which costs one
`stat` to check. A touched file is *changed* if its digest differs too. Signatures are compared for equality, never for
order, so restoring an older file counts like any other edit.
"""

from __future__ import annotations

import os
import stat
import time

from torchforge.runtime.files import MISSING_SIGNATURE, UNKNOWN_SIGNATURE, get_file_signature, get_signature_mtime_ns

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Iterable
    from typing import Any

UNREADABLE_DIGEST = ""
"""The digest of a file that is missing or cannot be read."""
_SPECIAL_FILE_DIGEST = "other"
_UNKNOWN_DIGEST = "unknown"
"""A digest that no file has."""
_DIGEST_LENGTH = 20

_UNRELIABLE_SIGNATURE_PREFIX = "unreliable-"
"""It makes a recorded signature differ from the file's, so that the next check compares digests."""
_COARSE_TIMESTAMP_WINDOW_NS = 2 * 10**9

_BINARY_MAGIC_NUMBERS = (b"\x7fELF", b"!<ar")
_LARGE_BINARY_BYTES = 4 * 2**20
_SAMPLE_BYTES = 2**16


class FileSnapshot:
    """The signature and the digest that each file of a set had when it was recorded."""

    def __init__(self) -> None:
        # Both have the same keys.
        self.signatures: dict[str, str] = {}
        self._digests: dict[str, str] = {}

    @classmethod
    def from_builtins(cls, data: Any) -> FileSnapshot:
        snapshot = cls()
        snapshot.signatures, snapshot._digests = data
        return snapshot

    def to_builtins(self) -> object:
        """Return a value that `disk_cache` can store and `from_builtins` accepts."""
        return self.signatures, self._digests

    def record_files(self, paths: Iterable[str]) -> None:
        """Record the current signature and digest of each of `paths`."""
        for path in paths:
            signature = get_file_signature(path)
            if _is_signature_unreliable(signature):
                signature = _UNRELIABLE_SIGNATURE_PREFIX + signature
            self.signatures[path] = signature
            self._digests[path] = compute_file_digest(path)

    def mark_as_changed(self, paths: Iterable[str]) -> None:
        """Make each of `paths` count as touched and changed until it is recorded again."""
        for path in paths:
            self.signatures[path] = UNKNOWN_SIGNATURE
            self._digests[path] = _UNKNOWN_DIGEST

    def mark_as_missing(self, paths: Iterable[str]) -> None:
        """Record each of `paths` as nonexistent, so that it counts as touched if it exists."""
        for path in paths:
            self.signatures[path] = MISSING_SIGNATURE
            self._digests[path] = UNREADABLE_DIGEST

    def remove_all_except(self, retained_paths: Container[str]) -> None:
        """Stop tracking the files that are not in `retained_paths`."""
        for path in [path for path in self.signatures if path not in retained_paths]:
            del self.signatures[path]
            del self._digests[path]

    def find_touched_files(self) -> list[str]:
        return [path for path, signature in self.signatures.items() if get_file_signature(path) != signature]

    def find_changed_files(self, touched_paths: Iterable[str] | None = None) -> list[str]:
        """Return the files whose content differs. `touched_paths` is the result of `find_touched_files`, if known."""
        if touched_paths is None:
            touched_paths = self.find_touched_files()
        return [path for path in touched_paths if compute_file_digest(path) != self._digests[path]]

    def reset_future_mtimes(self, now_ns: int) -> bool:
        """Give the current time to each untouched file with an mtime after `now_ns`. Return whether there was any.

        Such a file would stay newer than everything built from it, so ninja would rebuild on every run.
        """
        future_paths = [
            path
            for path, signature in self.signatures.items()
            if get_signature_mtime_ns(signature) > now_ns and get_file_signature(path) == signature
        ]
        reset_paths = [path for path in future_paths if try_reset_mtime(path)]
        self.record_files(reset_paths)
        return bool(reset_paths)


class DirectorySnapshot:
    """The signature and the entry names that each directory of a set had when it was recorded."""

    def __init__(self) -> None:
        # Both have the same keys.
        self.signatures: dict[str, str] = {}
        self.entry_names: dict[str, frozenset[str]] = {}

    @classmethod
    def from_builtins(cls, data: Any) -> DirectorySnapshot:
        snapshot = cls()
        snapshot.signatures, snapshot.entry_names = data
        return snapshot

    def to_builtins(self) -> object:
        """Return a value that `disk_cache` can store and `from_builtins` accepts."""
        return self.signatures, self.entry_names

    def record_directory(self, directory: str, previous: DirectorySnapshot) -> None:
        """Record `directory`, reusing its listing in `previous` if its signature is the same."""
        signature = get_file_signature(directory)
        self.signatures[directory] = signature
        if previous.signatures.get(directory) == signature:
            self.entry_names[directory] = previous.entry_names[directory]
        else:
            self.entry_names[directory] = list_directory(directory)

    def remove_directory(self, directory: str) -> None:
        """Stop tracking `directory`, if it is tracked."""
        self.signatures.pop(directory, None)
        self.entry_names.pop(directory, None)

    def has_touched_directory(self) -> bool:
        return any(get_file_signature(directory) != signature for directory, signature in self.signatures.items())


def list_directory(directory: str) -> frozenset[str]:
    """Return the entry names of `directory`, or none if it is not a readable directory."""
    try:
        return frozenset(os.listdir(directory))
    except OSError:
        return frozenset()


def try_reset_mtime(path: str) -> bool:
    """Set the mtime of `path` to the current time. Return False if that fails, as for another user's file."""
    try:
        os.utime(path)
    except OSError:
        return False
    return True


def compute_file_digest(path: str) -> str:
    """Return a digest of the content of `path`, or `UNREADABLE_DIGEST`.

    For a large binary, hash only the size, the mtime and both ends. For a path that ends in `/`, hash the entry names
    of that directory.
    """
    from torchforge.runtime.digest import compute_digest

    try:
        if path.endswith("/"):
            names = sorted(name for name in os.listdir(path) if not name.startswith(".") and name != "__pycache__")
            return compute_digest(os.fsencode("/".join(names)), _DIGEST_LENGTH)
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return _SPECIAL_FILE_DIGEST
        with open(path, "rb") as file:
            content = file.read(_SAMPLE_BYTES)
            if status.st_size > _LARGE_BINARY_BYTES and content.startswith(_BINARY_MAGIC_NUMBERS):
                content += b"%d %d" % (status.st_size, status.st_mtime_ns)
                file.seek(-_SAMPLE_BYTES, os.SEEK_END)
            return compute_digest(content + file.read(), _DIGEST_LENGTH)
    except OSError:
        return UNREADABLE_DIGEST


def find_files_modified_between(paths: Iterable[str], start_ns: int, end_ns: int) -> dict[str, int]:
    """Return those of `paths` that were modified in the interval (start_ns, end_ns], each with the last such time.

    A path counts as modified if its file was written, renamed or linked, or if an ancestor directory was renamed or is
    a new symlink. The times are ctimes, which no tool can set back.
    """
    rename_times = {"": 0, "/": 0}

    def get_time_if_in_interval(time_ns: int) -> int:
        if start_ns < time_ns <= end_ns:
            return time_ns
        return 0

    def get_rename_time(directory: str) -> int:
        if directory not in rename_times:
            status = os.lstat(directory)
            rename_time = get_rename_time(os.path.dirname(directory))
            # Adding an entry sets both the ctime and the mtime of a directory, but renaming it sets only the ctime.
            if stat.S_ISLNK(status.st_mode) or status.st_ctime_ns != status.st_mtime_ns:
                rename_time = max(rename_time, get_time_if_in_interval(status.st_ctime_ns))
            rename_times[directory] = rename_time
        return rename_times[directory]

    modification_times = {}
    for path in paths:
        try:
            modification_time = max(
                get_time_if_in_interval(os.stat(path).st_ctime_ns),
                get_time_if_in_interval(os.lstat(path).st_ctime_ns),
                get_rename_time(os.path.dirname(path)),
            )
        except OSError:
            continue
        if modification_time:
            modification_times[path] = modification_time
    return modification_times


def _is_signature_unreliable(signature: str) -> bool:
    """Return whether another write could leave `signature` unchanged: it is recent and its ctime is a whole second."""
    has_coarse_timestamp = "000000000:" in signature
    return (
        has_coarse_timestamp and abs(time.time_ns() - get_signature_mtime_ns(signature)) < _COARSE_TIMESTAMP_WINDOW_NS
    )
