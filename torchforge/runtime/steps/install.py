"""Run CMake's install so that exactly the files whose content changed get a new mtime.

CMake copies a file unless its mtime is within one second of its source's. That misses a second edit within a second.
It also copies every header again that an install script has rewritten, which makes every extension rebuild. So this
module sets the mtimes before the install, to control what CMake copies, and restores them afterwards.
"""

from __future__ import annotations

import os
import subprocess
import sys

from torchforge.runtime.files import (
    UNKNOWN_SIGNATURE,
    get_file_signature,
    get_mtime_ns,
    get_output_signature,
    get_signature_mtime_ns,
    read_text_or_empty,
    remove_files,
    touch_file,
)
from torchforge.runtime.snapshot import compute_file_digest, find_files_modified_between
from torchforge.runtime.steps.install_rules import NO_SOURCE, InstallRules
from torchforge.runtime.steps.publish_record import InstalledCopy

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Iterable

_NS_PER_SECOND = 10**9
# These variables would change where or how CMake installs.
_IGNORED_VARIABLES = ("DESTDIR", "CMAKE_INSTALL_MODE")


def run_install(
    cmake: str,
    build_dir: str,
    rules: InstallRules,
    previous_copies: dict[str, InstalledCopy],
    stale_paths: Collection[str],
) -> dict[str, InstalledCopy]:
    """Run the install of `build_dir` and return the installed files by path. Exit if CMake fails.

    `previous_copies` are the files that exist from earlier installs. Those in `stale_paths` are copied again.
    """
    clock_path = f"{build_dir}/forge/clock"
    start_ns = touch_file(clock_path)
    current_paths = set()
    for path, copy in previous_copies.items():
        source = rules.find_source(path)
        if path not in stale_paths and source == copy.source:
            current_paths.add(path)
            # CMake skips a file that has the mtime of its source.
            _set_mtime(path, get_mtime_ns(source))
        else:
            _force_copy(path, source)
    signatures_before = {path: get_file_signature(path) for path in previous_copies}

    sources = {}
    for path in _run_install_script(cmake, build_dir):
        source = rules.find_source(path)
        if source != path:
            sources[path] = source
    source_signatures = _get_source_signatures(sources.values(), start_ns, clock_path)

    copies = {}
    for path, source in sources.items():
        previous_copy = previous_copies.get(path)
        if previous_copy and get_file_signature(path) == signatures_before[path]:
            digest = previous_copy.digest
        else:
            digest = compute_file_digest(path)

        if previous_copy is None:
            _set_mtime(path, get_mtime_ns(source))
        elif digest == previous_copy.digest:
            _set_mtime(path, min(get_signature_mtime_ns(previous_copy.output_signature), start_ns))
        elif path in current_paths:
            # An install script rewrote a file that it had already rewritten, so it needs fresh copies to work on.
            return run_install(cmake, build_dir, rules, previous_copies, previous_copies.keys())
        else:
            _set_mtime(path, start_ns)
        copies[path] = InstalledCopy(source, source_signatures[source], get_output_signature(path), digest)

    for path in previous_copies.keys() - copies.keys():
        if path not in stale_paths:
            _set_mtime(path, get_signature_mtime_ns(previous_copies[path].output_signature))
    return copies


def _force_copy(path: str, source: str) -> None:
    """Make CMake copy `source` to `path`, by removing `path` or giving it an mtime far from that of `source`."""
    # Setting the mtime of a link would also change its target, which may be a library in a build directory.
    if os.path.islink(path) or (os.path.isfile(path) and os.stat(path).st_nlink > 1):
        remove_files(path)
    elif get_mtime_ns(source) > 10 * _NS_PER_SECOND:
        _set_mtime(path, 1)
    else:
        _set_mtime(path, 100 * _NS_PER_SECOND)


def _run_install_script(cmake: str, build_dir: str) -> list[str]:
    """Run `cmake_install.cmake`, and return the paths in its manifest."""
    environment = {name: value for name, value in os.environ.items() if name not in _IGNORED_VARIABLES}
    command = [cmake, "-P", "cmake_install.cmake"]
    exit_code = subprocess.run(command, cwd=build_dir, env=environment, stdout=subprocess.DEVNULL).returncode
    if exit_code:
        sys.exit(exit_code)
    return [os.path.normpath(path) for path in read_text_or_empty(f"{build_dir}/install_manifest.txt").splitlines()]


def _get_source_signatures(sources: Iterable[str], start_ns: int, clock_path: str) -> dict[str, str]:
    """Return the signature of each of `sources`. It is unknown for one that was modified during the install."""
    signatures = {source: get_file_signature(source) for source in sources}
    for source in find_files_modified_between(signatures.keys() - {NO_SOURCE}, start_ns, touch_file(clock_path)):
        signatures[source] = UNKNOWN_SIGNATURE
    return signatures


def _set_mtime(path: str, mtime_ns: int) -> None:
    """Set the mtime of `path`, unless `mtime_ns` is 0 or `path` is missing or a symlink."""
    if mtime_ns and get_mtime_ns(path) not in (0, mtime_ns) and not os.path.islink(path):
        os.utime(path, ns=(mtime_ns, mtime_ns))
