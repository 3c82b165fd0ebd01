"""usage: run.py launcher.compile NAME=VALUE... -- [LAUNCHER...] COMPILER ARGUMENT...

The entry point of every compile. The settings are arguments, so that they also apply when ninja runs without forge.
"""

from __future__ import annotations

import os
import sys

from torchforge.runtime.launcher import debug_info
from torchforge.runtime.launcher.header_shadowing import may_be_stale, pop_checksum
from torchforge.runtime.launcher.invocation import get_option_value, is_host_specific, open_anonymous_file, run_command
from torchforge.runtime.launcher.path_mapping import PathMapping, disable_base_directory_if_outside

# torch's extension builder uses these options. ccache leaves depend mode unless it recognizes the dependency options,
# and with -MMD it would not detect a change to a system header.
_OPTION_REPLACEMENTS = {"--generate-dependencies-with-compile": "-MD", "--dependency-output": "-MF", "-MMD": "-MD"}
_OPTIMIZATION_LEVELS = ("-O1", "-O2", "-O3", "-Os")


def main(arguments: list[str]) -> int:
    separator_index = arguments.index("--")
    settings = dict(setting.split("=", 1) for setting in arguments[:separator_index])
    command = [_OPTION_REPLACEMENTS.get(argument, argument) for argument in arguments[separator_index + 1 :]]
    os.environ.update(settings)
    if "-DFORGE_OPTIMIZE" in command:
        command = _restore_optimization_level(command)
    if "CCACHE_DEPEND" in settings:
        return _compile_with_ccache(command[0], command[1:])
    from torchforge.runtime.launcher.on_miss import compile_object

    return compile_object(command)


def _restore_optimization_level(command: list[str]) -> list[str]:
    """Repeat the release optimization level at the end of `command`, where it takes precedence.

    The -O0 of a -dev or -debug build follows every flag that CMake can set for a single source.
    """
    for argument in reversed(command):
        if argument in _OPTIMIZATION_LEVELS:
            return [*command, argument]
    return [*command, "-O2"]


def _compile_with_ccache(ccache: str, command: list[str]) -> int:
    """Run the compiler `command` through the executable `ccache` and return the exit status."""
    for name in ("CCACHE_NODEPEND", "CCACHE_NODIRECT", "CCACHE_NOCPP2"):
        os.environ.pop(name, None)
    disable_base_directory_if_outside()
    mapping = PathMapping()
    mapping.create_symlinks()
    miss_log_descriptor = _install_miss_handler(ccache)
    uses_placeholders = _configure_directory_hashing(command)
    ccache_command = [ccache, command[0], *map(mapping.map_argument, command[1:])]
    depfile = get_option_value(command, "-MF")

    def run_and_restore_depfile() -> tuple[int, bytes]:
        """Return the exit status and the checksum that was cached in the depfile."""
        status = _run_ccache(ccache_command)
        if status != 0:
            return status, b""
        checksum = pop_checksum(depfile)
        mapping.unmap_depfile(depfile)
        return 0, checksum

    status, cached_checksum = run_and_restore_depfile()
    is_cache_hit = status == 0 and os.fstat(miss_log_descriptor).st_size == 0
    if is_cache_hit and may_be_stale(command, cached_checksum):
        os.environ["CCACHE_RECACHE"] = "1"
        status, _ = run_and_restore_depfile()
    if status == 0 and uses_placeholders:
        debug_info.replace_placeholders(command)
    return status


def _configure_directory_hashing(command: list[str]) -> bool:
    """Exclude the working directory from the cache key, unless the output of `command` must contain its path.

    Return whether the object will contain placeholders for the directory paths.
    """
    embeds_paths = debug_info.embeds_directory_paths(command)
    uses_placeholders = embeds_paths and debug_info.supports_placeholders(command)
    for name in ("CCACHE_HASHDIR", "CCACHE_NOHASHDIR", "FORGE_PLACEHOLDER"):
        os.environ.pop(name, None)
    if embeds_paths and not uses_placeholders:
        os.environ["CCACHE_HASHDIR"] = "1"
    else:
        os.environ["CCACHE_NOHASHDIR"] = "1"
    if uses_placeholders:
        os.environ["FORGE_PLACEHOLDER"] = "1"
    return uses_placeholders


def _run_ccache(ccache_command: list[str]) -> int:
    if "FORGE_REMOTE_CACHE" not in os.environ or is_host_specific(ccache_command):
        return run_command(ccache_command)
    from torchforge.runtime.launcher.shared_cache import run_with_shared_cache

    return run_with_shared_cache(ccache_command)


def _install_miss_handler(ccache: str) -> int:
    """Make ccache run `on_miss.sh` on a cache miss. Return the descriptor of a file that stays empty on a hit."""
    miss_log_descriptor = open_anonymous_file()
    os.set_inheritable(miss_log_descriptor, True)
    # ccache splits CCACHE_PREFIX at spaces, so the script is passed by descriptor and not by path.
    launcher_directory = os.path.dirname(os.path.abspath(__file__))
    script_descriptor = os.open(os.path.join(launcher_directory, "on_miss.sh"), os.O_RDONLY)
    os.set_inheritable(script_descriptor, True)
    os.environ.update(
        FORGE_CCACHE=ccache,
        FORGE_LAUNCHER_DIR=launcher_directory,
        FORGE_MISSES=str(miss_log_descriptor),
        FORGE_PYTHON=sys.executable,
        FORGE_USERS_PREFIX=os.environ.get("CCACHE_PREFIX", ""),
        CCACHE_PREFIX=f"/bin/sh /proc/self/fd/{script_descriptor}",
    )
    return miss_log_descriptor
