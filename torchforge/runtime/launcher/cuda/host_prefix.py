"""Precompile the part of cudafe++'s output that comes from the headers, for a source that is edited repeatedly.

The compiler reads the same tokens in the same order as without the precompiled header, so no analysis is needed.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil

from torchforge.runtime.files import get_mtime_ns, touch_file, write_atomically
from torchforge.runtime.launcher.cuda import stage_cache
from torchforge.runtime.launcher.cuda.stage_plan import StageCommand
from torchforge.runtime.launcher.cuda.stage_runner import StageFailedError, StageRunner

_PREFIX_DIRECTORY = f"{stage_cache.CUDA_DIRECTORY}/precompiled"
# Each takes about 400 MB.
_MAX_PREFIX_COUNT = 4
_FILE_MARKER = re.compile(rb'\n# \d+ "(?!<)')
_DIAGNOSTIC_PRAGMA = re.compile(rb"\n#pragma GCC diagnostic (\w+)[^\n]*")
_LANGUAGE_OPTION = " -x c++ "


def try_compile_with_prefix(runner: StageRunner, command: StageCommand, source_path: str, source: bytes) -> bool:
    """Run GCC's `command` over a precompiled prefix of `source`, and return whether it succeeded without diagnostics.

    GCC drops the diagnostic pragmas of a precompiled header, so only the plain command's diagnostics are reliable.
    """
    prefix = source[: _find_prefix_end(source)]
    if len(prefix) < len(source) // 2 or _LANGUAGE_OPTION not in command.text:
        return False
    key = runner.compute_key(command, [prefix])
    directory = f"{_PREFIX_DIRECTORY}/{key}"
    # A prefix is worth precompiling when it is seen for the second time.
    if stage_cache.load_entry_parts(key) is None:
        stage_cache.save_entry_parts(key, [])
        return False
    if os.path.exists(f"{directory}/unusable"):
        return False
    header = f"{directory}/prefix.h"
    try:
        if os.path.exists(f"{header}.gch") or _precompile_prefix(runner, command, source_path, header, prefix):
            os.utime(directory)
            remainder_path = f"{source_path}.remainder.cpp"
            write_atomically(remainder_path, _get_active_pragmas(prefix) + b"\n" + source[len(prefix) :])
            options = f"{_LANGUAGE_OPTION}-include {header} "
            if not runner.run_stage(command.replace_text({source_path: remainder_path, _LANGUAGE_OPTION: options})):
                return True
    except StageFailedError:
        return False
    shutil.rmtree(directory, ignore_errors=True)
    touch_file(f"{directory}/unusable")
    return False


def _find_prefix_end(source: bytes) -> int:
    """Return the offset of the first line marker that returns from a header to the source file, or 0."""
    first_line = source[: source.find(b"\n") + 1]
    file_name = first_line.partition(b' "')[2]
    for marker in _FILE_MARKER.finditer(source):
        if not source.startswith(file_name, marker.end()):
            name_offset = source.find(b' "' + file_name, marker.end())
            return source.rfind(b"\n", 0, max(name_offset, 0)) + 1
    return 0


def _get_active_pragmas(prefix: bytes) -> bytes:
    """Return the diagnostic pragmas that are in effect at the end of `prefix`."""
    pragmas: list[bytes] = []
    push_indexes = []
    for pragma in _DIAGNOSTIC_PRAGMA.finditer(prefix):
        if pragma[1] == b"push":
            push_indexes.append(len(pragmas))
        pragmas.append(pragma[0])
        if pragma[1] == b"pop":
            del pragmas[push_indexes.pop() if push_indexes else 0 :]
    return b"".join(pragmas)


def _precompile_prefix(
    runner: StageRunner, command: StageCommand, source_path: str, header: str, prefix: bytes
) -> bool:
    """Write `prefix` to `header` and precompile it. Return False if it does not compile without diagnostics."""
    _evict_least_recently_used()
    write_atomically(header, prefix)
    temporary_path = f"{source_path}.gch"
    replacements = {source_path: header, _LANGUAGE_OPTION: " -x c++-header ", command.get_path("-o"): temporary_path}
    try:
        if runner.run_stage(command.replace_text(replacements)):
            return False
    except StageFailedError as failure:
        if failure.status < 0:
            raise
        return False
    os.replace(temporary_path, f"{header}.gch")
    return True


def _evict_least_recently_used() -> None:
    """Make room for one more prefix."""
    with contextlib.suppress(FileNotFoundError):
        directories = [entry.path for entry in os.scandir(_PREFIX_DIRECTORY)]
        for directory in sorted(directories, key=get_mtime_ns, reverse=True)[_MAX_PREFIX_COUNT - 1 :]:
            shutil.rmtree(directory, ignore_errors=True)
