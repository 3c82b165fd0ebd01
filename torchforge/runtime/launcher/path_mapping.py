"""Map paths to a form that is the same for every user and checkout, so that their compiles share cache keys.

ccache makes the paths inside the checkout relative. Each installation outside it, specified as FORGE_ROOT_<role>, is
passed to ccache as the symlink `forge/roots/<role>`. The compiler and ninja receive the real paths.
"""

from __future__ import annotations

import os

from torchforge.runtime.files import read_bytes_or_empty, write_atomically
from torchforge.runtime.launcher.invocation import STATE_DIRECTORY, encode_dependency

_ROOT_VARIABLE_PREFIX = "FORGE_ROOT_"
_SYMLINK_DIRECTORY = f"{STATE_DIRECTORY}/roots"
_PATH_OPTIONS = ("", "-I", "-isystem", "-isystem=", "-ccbin=", "--sysroot=", "--gcc-install-dir=", "-B")
# ccache 4.7 treats `/` as a path in the checkout and makes it relative, so the key would contain the checkout's depth.
_DEFAULT_SYSROOT = "--sysroot=/"
_MAPPED_DEFAULT_SYSROOT = "--sysroot=/."


class PathMapping:
    """`map_*` converts real paths to the form that ccache sees and stores, and `unmap_*` converts them back."""

    def __init__(self) -> None:
        variables = sorted(name for name in os.environ if name.startswith(_ROOT_VARIABLE_PREFIX))
        # The longest path comes first, because one installation can be inside another.
        variables.sort(key=lambda name: -len(os.environ[name]))
        self._roots_by_symlink = {
            f"{_SYMLINK_DIRECTORY}/{name.removeprefix(_ROOT_VARIABLE_PREFIX)}": os.environ[name] for name in variables
        }

    def create_symlinks(self) -> None:
        for symlink, root in self._roots_by_symlink.items():
            if not os.path.islink(symlink) or os.readlink(symlink) != root:
                os.makedirs(_SYMLINK_DIRECTORY, exist_ok=True)
                temporary_symlink = f"{symlink}.{os.urandom(4).hex()}"
                os.symlink(root, temporary_symlink)
                os.replace(temporary_symlink, symlink)

    def map_argument(self, argument: str) -> str:
        if argument == _DEFAULT_SYSROOT:
            return _MAPPED_DEFAULT_SYSROOT
        for symlink, root in self._roots_by_symlink.items():
            argument = _replace_directory_in_argument(argument, root, symlink)
        return argument

    def unmap_argument(self, argument: str) -> str:
        if argument == _MAPPED_DEFAULT_SYSROOT:
            return _DEFAULT_SYSROOT
        for symlink, root in self._roots_by_symlink.items():
            argument = _replace_directory_in_argument(argument, symlink, root)
        return argument

    def map_depfile(self, depfile: str) -> None:
        """Map the paths in `depfile` before ccache stores it.

        This includes the checkout. ccache does not convert a path that contains a space, so other checkouts would
        depend on this one's files.
        """
        replacements = []
        for mapped_directory, directory in self._get_depfile_mappings():
            replacements += [(directory, mapped_directory), (os.path.realpath(directory), mapped_directory)]
        _replace_directories_in_depfile(depfile, replacements)
        checkout = os.environ.get("CCACHE_BASEDIR")
        if checkout and os.path.exists(depfile):
            _remove_build_directory_name(depfile, os.path.realpath(checkout))

    def unmap_depfile(self, depfile: str) -> None:
        """Restore the absolute paths in `depfile`.

        ninja identifies the headers that are generated into the checkout by absolute path, and would otherwise miss
        their changes.
        """
        _replace_directories_in_depfile(depfile, self._get_depfile_mappings())

    def _get_depfile_mappings(self) -> list[tuple[str, str]]:
        """Return (mapped directory, real directory) for each installation and for the checkout."""
        mappings = list(self._roots_by_symlink.items())
        checkout = os.environ.get("CCACHE_BASEDIR")
        if checkout:
            mappings.append((os.path.relpath(os.path.realpath(checkout)), checkout))
        return mappings


def disable_base_directory_if_outside() -> None:
    """Clear CCACHE_BASEDIR if the build directory is a symlink out of the checkout, where `..` does not lead back."""
    checkout = os.environ.get("CCACHE_BASEDIR")
    if checkout and not os.getcwd().startswith(os.path.join(os.path.realpath(checkout), "")):
        os.environ["CCACHE_BASEDIR"] = ""


def _remove_build_directory_name(depfile: str, checkout: str) -> None:
    """Shorten `../../build/PRESET/x.h` to `x.h` in `depfile`, because other presets share the cache entry."""
    import re

    build_dir_via_checkout = os.path.join(os.path.relpath(checkout), os.path.relpath(os.getcwd(), checkout))
    content = read_bytes_or_empty(depfile).replace(_encode_directory(build_dir_via_checkout), b" ")
    # A kernel's generated wrapper includes it by a relative path with inner `..` components.
    content = re.sub(rb"(?<=[^\\] )[^/\s]\S*/\.\./\S*", lambda match: os.path.normpath(match[0]), content)
    write_atomically(depfile, content)


def _replace_directory_in_argument(argument: str, old_directory: str, new_directory: str) -> str:
    option, match, path_suffix = argument.partition(old_directory)
    if match and option in _PATH_OPTIONS and path_suffix[:1] in ("", "/"):
        return option + new_directory + path_suffix
    return argument


def _replace_directories_in_depfile(depfile: str, replacements: list[tuple[str, str]]) -> None:
    original_content = read_bytes_or_empty(depfile)
    content = original_content
    for old_directory, new_directory in replacements:
        content = content.replace(_encode_directory(old_directory), _encode_directory(new_directory))
    if content != original_content:
        write_atomically(depfile, content)


def _encode_directory(directory: str) -> bytes:
    return encode_dependency(f"{directory}/")
