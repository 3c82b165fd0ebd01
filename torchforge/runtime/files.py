"""File reads, atomic writes and file signatures.

`pathlib` and `contextlib` are avoided because importing them takes longer than a compiler cache hit.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from pathlib import Path

MISSING_SIGNATURE = ""
"""The signature of a file that does not exist."""
UNKNOWN_SIGNATURE = "unknown:0"
"""A signature that no file has. Record it for a file whose content cannot be trusted, so that it counts as modified."""


def read_bytes_or_empty(path: Path | str) -> bytes:
    """Return the content of `path`, or no bytes if it does not exist. Any other failure raises OSError."""
    try:
        with open(path, "rb") as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        return b""


def read_text_or_empty(path: Path | str) -> str:
    """Return `read_bytes_or_empty(path)` decoded like a file name, which accepts any bytes."""
    return os.fsdecode(read_bytes_or_empty(path))


def read_bytes_if_readable(path: Path | str) -> bytes:
    """Return the content of `path`, or no bytes if it is missing, a directory or not readable by this user.

    Use it to scan files that forge does not own.
    """
    try:
        return read_bytes_or_empty(path)
    except (IsADirectoryError, PermissionError):
        return b""


def write_atomically(path: Path | str, content: str | bytes, *, mode: int | None = None) -> None:
    """Atomically replace `path`, or its target if it is a symlink. Keep its permissions if `mode` is None."""
    path = os.path.realpath(path)
    directory, name = os.path.split(path)
    if mode is None:
        mode = _get_permissions(path)
    os.makedirs(directory, exist_ok=True)
    temporary_path = f"{directory}/.{name}.{os.urandom(4).hex()}.forge-partial"
    # The content may be a secret, so the file is private until it has its final `mode`.
    initial_mode = 0o666 if mode is None else 0o600
    try:
        descriptor = os.open(temporary_path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, initial_mode)
        with open(descriptor, "wb") as file:
            file.write(_to_bytes(content))
        if mode is not None:
            os.chmod(temporary_path, mode)
        os.replace(temporary_path, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from error
    finally:
        remove_files(temporary_path)


def write_if_changed(path: Path | str, content: str | bytes, *, mode: int | None = None) -> bool:
    """Write `path` unless it already has this `content` and `mode`, and return whether it was written.

    An unchanged file keeps its mtime, so ninja does not rerun the steps that depend on it.
    """
    current_mode = _get_permissions(path)
    if current_mode is not None and mode in (None, current_mode) and read_bytes_or_empty(path) == _to_bytes(content):
        return False
    write_atomically(path, content, mode=mode)
    return True


def touch_file(path: str) -> int:
    """Create or truncate `path`, which works on a full disk, and return the file system's time in nanoseconds."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    open(path, "wb").close()
    os.utime(path)
    return get_mtime_ns(path)


def append_bytes(path: str, data: bytes) -> None:
    with open(path, "ab", buffering=0) as file:
        file.write(data)


def remove_files(*paths: Path | str) -> None:
    """Remove those of `paths` that exist."""
    for path in paths:
        try:  # noqa: SIM105
            os.unlink(path)
        except FileNotFoundError:
            pass


def get_file_signature(path: Path | str) -> str:
    """Return a string that changes whenever the file at `path` is modified or replaced, or `MISSING_SIGNATURE`.

    Like an entry of git's index, it includes the inode and the ctime, which `cp -p` and `touch` cannot set back.
    """
    try:
        status = os.stat(path)
    except OSError:
        return MISSING_SIGNATURE
    return f"{status.st_ino}-{status.st_ctime_ns}:{status.st_size}:{status.st_mtime_ns}"


def get_output_signature(path: Path | str) -> str:
    """Return the size and mtime of the build output `path`, or `MISSING_SIGNATURE`.

    Unlike `get_file_signature`, the value does not change when a hard link to the file is created.
    """
    try:
        status = os.stat(path)
    except OSError:
        return MISSING_SIGNATURE
    return f"{status.st_size}:{status.st_mtime_ns}"


def get_mtime_ns(path: Path | str) -> int:
    """Return the mtime of `path` in nanoseconds, or 0 if it does not exist."""
    return get_signature_mtime_ns(get_file_signature(path))


def get_signature_mtime_ns(signature: str) -> int:
    """Return the mtime in a `signature` from `get_file_signature` or `get_output_signature`."""
    return int(signature.rpartition(":")[2] or 0)


def write_depfile(path: str, output: str, inputs: Iterable[str]) -> None:
    """Write a Makefile-style depfile that makes `output` depend on `inputs`."""
    escaped_inputs = " \\\n ".join(map(_escape_depfile_path, inputs))
    write_atomically(path, f"{_escape_depfile_path(output)}: {escaped_inputs}\n")


def _escape_depfile_path(path: str) -> str:
    return path.replace(" ", "\\ ").replace("#", "\\#").replace("$", "$$")


def _to_bytes(content: str | bytes) -> bytes:
    if isinstance(content, str):
        return content.encode("utf-8", "surrogateescape")
    return content


def _get_permissions(path: Path | str) -> int | None:
    if not os.path.exists(path):
        return None
    return os.stat(path).st_mode & 0o7777
