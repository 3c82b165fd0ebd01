"""Make objects with debug information shareable, although they contain the paths of the checkout and the build.

The compiler writes fixed-length placeholders for both directories, and ccache stores that object. The launcher then
replaces the placeholders with the real paths, so that a debugger finds the sources without any configuration.
"""

from __future__ import annotations

import os

from torchforge.runtime.files import read_bytes_or_empty, write_atomically
from torchforge.runtime.launcher.invocation import get_option_value, has_auxiliary_outputs

_PLACEHOLDER_LENGTH = 240
_CHECKOUT_PLACEHOLDER = "/forge-checkout".ljust(_PLACEHOLDER_LENGTH, "_")
_BUILD_PLACEHOLDER = "/forge-build".ljust(_PLACEHOLDER_LENGTH, "_")
_STRING_SECTIONS = (".debug_str", ".debug_line_str")
# With these flags the paths in the object are compressed, or the user maps them.
_DEVICE_DEBUG_FLAGS = ("-G", "--device-debug", "-lineinfo", "--generate-line-info")
_UNSUPPORTED_FLAG_PREFIXES = ("-gz", "-flto", "--compress-debug", "-fdebug-prefix-map", "-ffile-prefix-map")
_FORWARDING_OPTIONS = ("-Xcompiler", "--compiler-options", "-Wa")


def embeds_directory_paths(command: list[str]) -> bool:
    """Return whether an output of `command` contains the working directory.

    ccache has a similar check, but it mistakes nvcc's `-gencode` for a `-g` option.
    """
    flags = _collect_flags(command)
    if any(flag.startswith("-g") and not flag.startswith("-gencode") for flag in flags):
        return True
    return not flags.isdisjoint(("--debug", *_DEVICE_DEBUG_FLAGS)) or has_auxiliary_outputs(command)


def supports_placeholders(command: list[str]) -> bool:
    """Return whether placeholders can be written to the object of `command` and replaced afterwards."""
    if not os.environ.get("CCACHE_BASEDIR") or has_auxiliary_outputs(command):
        return False
    flags = _collect_flags(command)
    if any(flag in _DEVICE_DEBUG_FLAGS or flag.startswith(_UNSUPPORTED_FLAG_PREFIXES) for flag in flags):
        return False
    # These characters cannot be escaped in -fdebug-prefix-map.
    reserved_characters = {"="}
    if _is_cuda_command(command):
        reserved_characters.update(", '\"\\$&")
    return all(
        len(os.fsencode(directory)) <= _PLACEHOLDER_LENGTH and reserved_characters.isdisjoint(directory)
        for directory, _ in _get_prefix_map()
    )


def add_placeholder_options(command: list[str]) -> list[str]:
    option = "-fdebug-prefix-map"
    if _is_cuda_command(command):
        option = f"-Xcompiler={option}"
    return [*command, *(f"{option}={directory}={placeholder}" for directory, placeholder in _get_prefix_map())]


def replace_placeholders(command: list[str]) -> None:
    """Write the real directories over the placeholders in the object of `command`, without changing any offset."""
    from pathlib import Path

    from torchforge.runtime.elf import ElfFile, InvalidElfError

    object_path = get_option_value(command, "-o")
    try:
        string_tables = [range(*ElfFile(Path(object_path)).get_section_range(name)) for name in _STRING_SECTIONS]
    except InvalidElfError:
        return
    content = bytearray(read_bytes_or_empty(object_path))
    directories = {placeholder.encode(): os.fsencode(directory) for directory, placeholder in _get_prefix_map()}
    for placeholder, directory in directories.items():
        start = content.find(placeholder)
        while start >= 0:
            end = content.index(0, start)
            path_suffix = content[start + _PLACEHOLDER_LENGTH : end]
            if any(start in table for table in string_tables):
                content[start:end] = (directory + path_suffix).ljust(end - start, b"\0")
            else:
                # The next field follows an inline string's terminator, so the path is padded with slashes.
                content[start:end] = directory.ljust(_PLACEHOLDER_LENGTH, b"/") + path_suffix
            start = content.find(placeholder, start)
    write_atomically(object_path, bytes(content))


def _get_prefix_map() -> list[tuple[str, str]]:
    """Return (directory, placeholder) pairs, with and without symlinks resolved. The last match takes precedence."""
    checkout = os.environ["CCACHE_BASEDIR"]
    resolved_checkout = os.path.realpath(checkout)
    resolved_build_dir = os.getcwd()
    build_dir = checkout + resolved_build_dir[len(resolved_checkout) :]
    prefix_map = [
        (resolved_checkout, _CHECKOUT_PLACEHOLDER),
        (checkout, _CHECKOUT_PLACEHOLDER),
        (resolved_build_dir, _BUILD_PLACEHOLDER),
        (build_dir, _BUILD_PLACEHOLDER),
    ]
    return list(dict.fromkeys(prefix_map))


def _is_cuda_command(command: list[str]) -> bool:
    return get_option_value(command, "-x") == "cu" or any(argument.endswith(".cu") for argument in command)


def _collect_flags(command: list[str]) -> set[str]:
    """Return the arguments of `command`, including those that it forwards to the host compiler or the assembler."""
    flags: set[str] = set()
    for argument in command:
        if argument.startswith(_FORWARDING_OPTIONS):
            argument = argument.replace("=", ",", 1)
        flags.update(argument.split(","))
    return flags
