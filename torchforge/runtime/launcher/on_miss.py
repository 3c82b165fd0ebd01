"""usage: run.py launcher.on_miss COMPILER ARGUMENT...

Compile an object that is not in the cache. ccache runs this as its prefix command, so the farm and the precompiled
headers affect neither its cache key nor the dependencies that it records.
"""

from __future__ import annotations

import os

from torchforge.runtime.files import write_atomically
from torchforge.runtime.launcher.debug_info import add_placeholder_options
from torchforge.runtime.launcher.header_shadowing import add_probed_headers, append_checksum
from torchforge.runtime.launcher.invocation import capture_output, get_option_value, run_command
from torchforge.runtime.launcher.path_mapping import PathMapping


def main(arguments: list[str]) -> int:
    # This tells `launcher.compile` that the result is not a cache hit.
    os.write(int(os.environ["FORGE_MISSES"]), b"!")
    mapping = PathMapping()
    command = [mapping.unmap_argument(argument) for argument in arguments]
    if "FORGE_PLACEHOLDER" in os.environ:
        command = add_placeholder_options(command)

    user_prefix = []
    if "FORGE_FARM" not in os.environ:
        user_prefix = _get_user_prefix_command()
    status = run_command([*user_prefix, *command]) if user_prefix else compile_object(command)

    if status == 0:
        depfile = get_option_value(command, "-MF")
        add_probed_headers(command)
        append_checksum(depfile)
        mapping.map_depfile(depfile)
    return status


def compile_object(command: list[str]) -> int:
    """Run the compiler `command`, on the farm if one is configured, and return the exit status."""
    if "FORGE_COMMAND_FILE" in os.environ:
        # The caller only needs the command as ccache has rewritten it. After a failure, ccache stores nothing.
        write_atomically(os.environ["FORGE_COMMAND_FILE"], "\0".join(command))
        return 1
    if "FORGE_FARM" in os.environ:
        from torchforge.runtime.launcher.farm import compile_on_farm

        return compile_on_farm(command, _compile_locally)
    return _compile_locally(command)


def _compile_locally(command: list[str]) -> int:
    if "FORGE_PRECOMPILE" in os.environ:
        from torchforge.runtime.launcher.pch.selection import try_compile_with_pch

        try:
            if try_compile_with_pch(command):
                return 0
        except OSError:
            pass  # For example, the disk can have space for an object but not for a precompiled header.
    if os.path.basename(command[0]) == "nvcc" and os.environ.get("FORGE_CUDA_STAGES") != "0":
        from torchforge.runtime.launcher.cuda.pipeline import try_compile_in_stages

        status = try_compile_in_stages(command)
        if status is not None:
            return status
    return run_command(command)


def _get_user_prefix_command() -> list[str]:
    """Return the user's ccache prefix command, such as distcc, which `launcher.compile` has overridden."""
    # Otherwise `ccache --get-config` would report the override.
    del os.environ["CCACHE_PREFIX"]
    prefix = os.environ["FORGE_USERS_PREFIX"]
    if not prefix:
        prefix = os.fsdecode(capture_output([os.environ["FORGE_CCACHE"], "--get-config", "prefix_command"]) or b"")
    return prefix.split()
