"""Install a library by atomically replacing the installed file with a hard link to the built one."""

from __future__ import annotations

import contextlib
import os

from torchforge.runtime.files import remove_files

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def replace_with_hard_link(built_path: str, installed_path: str) -> None:
    """Make `installed_path` a hard link to `built_path`, or a copy if linking fails.

    A running process keeps the old file, and a starting one loads the old or the new file, never a partial one.
    """
    if os.path.exists(installed_path) and os.path.samefile(built_path, installed_path):
        return
    directory, name = os.path.split(installed_path)
    temporary_path = os.path.join(directory, f".partial-{name}")
    remove_files(temporary_path)
    os.makedirs(directory, exist_ok=True)
    try:
        os.link(built_path, temporary_path)
    except OSError:
        import shutil

        shutil.copy2(built_path, temporary_path)
    # A rename over an existing file makes ext4 flush the new file at once, which would delay the next steps.
    if _try_exchange_files(temporary_path, installed_path):
        _remove_in_background(temporary_path)
    else:
        os.replace(temporary_path, installed_path)


def _try_exchange_files(first_path: str, second_path: str) -> bool:
    """Atomically swap two files. Return False if `second_path` is not a file or the system cannot swap them."""
    if not os.path.isfile(second_path):
        return False
    try:
        import ctypes

        renameat2 = ctypes.CDLL(None).renameat2
    except (AttributeError, ImportError):
        return False
    status = renameat2(_AT_FDCWD, os.fsencode(first_path), _AT_FDCWD, os.fsencode(second_path), _RENAME_EXCHANGE)
    return bool(status == 0)


def _remove_in_background(path: str) -> None:
    """Remove `path` without waiting for its blocks to be freed, which is slow for a large file.

    The last process that closes the file does the waiting, so a child keeps it open until this process has exited.
    """
    with open(path, "rb") as file:
        remove_files(path)
        # The write end stays open in this process, so the child's read returns when this process exits.
        read_descriptor, _write_descriptor = os.pipe()
        if os.fork() == 0:
            # ninja and the next forge would wait for a child that held their pipes or locks.
            open_descriptors = {int(name) for name in os.listdir("/proc/self/fd")}
            for descriptor in open_descriptors - {read_descriptor, file.fileno()}:
                with contextlib.suppress(OSError):
                    os.close(descriptor)
            os.read(read_descriptor, 1)
            os._exit(0)
