"""C and C++ compilers, identified by their predefined macros and not by their file names."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from torchforge.common.files import glob_sorted
from torchforge.common.versions import Version, format_version, parse_version
from torchforge.discovery.cache import run_cached_probe
from torchforge.tools.process import run_captured

_DEFAULT_CXX_NAMES = ("c++", "g++", "clang++")
# The order matters: "clang++" contains "g++".
_CXX_TO_C_NAME = {"clang++": "clang", "g++": "gcc", "c++": "cc", "icpx": "icx"}
_C_TO_CXX_NAME = {c_name: cxx_name for cxx_name, c_name in _CXX_TO_C_NAME.items()}
_CLANG_VERSION_MACROS = ("__clang_major__", "__clang_minor__", "__clang_patchlevel__")
_GCC_VERSION_MACROS = ("__GNUC__", "__GNUC_MINOR__", "__GNUC_PATCHLEVEL__")


@dataclass(frozen=True)
class Compiler:
    cxx: Path
    cc: Path
    family: str
    """`gcc` or `clang`."""
    version: Version
    origin: str
    gcc_toolchain_flags: tuple[str, ...] = ()
    """For GCC: the flags that make a Clang compile and link against this GCC's C and C++ libraries."""
    openmp_library: Path | None = None
    """For Clang: its OpenMP runtime, which is packaged separately."""

    def __str__(self) -> str:
        return f"{self.family} {format_version(self.version)}"


def inspect_explicit_compiler(
    cxx: str | None, cc: str | None, origin: str, environ: Mapping[str, str]
) -> Compiler | None:
    """Return the compiler that the user specified, or None if it is missing or does not run.

    If only one of `cxx` and `cc` is specified, the other is its sibling in the same directory, or else the default.
    """
    cxx_path = _find_program(cxx, environ)
    cc_path = _find_program(cc, environ)
    if not cxx and cc_path:
        cxx_path = _find_sibling(cc_path, _C_TO_CXX_NAME) or _find_program("c++", environ)
    if not cc and cxx_path:
        cc_path = _find_sibling(cxx_path, _CXX_TO_C_NAME) or _find_program("cc", environ)
    if cxx_path is None or cc_path is None:
        return None
    return _inspect_compiler(cxx_path, cc_path, origin)


def find_compilers(
    environ: Mapping[str, str], prefixes: Iterable[Path], system_root: Path = Path("/")
) -> list[Compiler]:
    """Return the default compilers, then the versioned ones on PATH, those in conda `prefixes` and Red Hat toolsets."""
    compilers_by_real_path: dict[Path, Compiler | None] = {}
    for cxx, origin in _iterate_candidates(environ, prefixes, system_root):
        real_path = cxx.resolve()
        if real_path in compilers_by_real_path:
            continue
        cc = _find_sibling(cxx, _CXX_TO_C_NAME)
        if cc:
            compilers_by_real_path[real_path] = _inspect_compiler(cxx, cc, origin)
    return [compiler for compiler in compilers_by_real_path.values() if compiler]


def _iterate_candidates(
    environ: Mapping[str, str], prefixes: Iterable[Path], system_root: Path
) -> Iterator[tuple[Path, str]]:
    """Yield the path and origin of each C++ compiler, in descending priority."""
    for name in _DEFAULT_CXX_NAMES:
        default_path = _find_program(name, environ)
        if default_path:
            yield default_path, "PATH"
    for name in ("g++", "clang++"):
        versioned_paths = []
        for directory in _list_path_directories(environ):
            versioned_paths += glob_sorted(directory, f"{name}-[0-9]*")
        for path in sorted(versioned_paths, key=lambda path: parse_version(path.name), reverse=True):
            yield path, "PATH"
    for prefix in prefixes:
        for pattern in ("bin/*-conda*-linux-gnu-g++", "bin/clang++"):
            for path in glob_sorted(prefix, pattern):
                yield path, "conda prefix"
    for path in reversed(glob_sorted(system_root, "opt/rh/*toolset-*/root/usr/bin/g++")):
        yield path, "toolset"


def _list_path_directories(environ: Mapping[str, str]) -> list[Path]:
    """Return the absolute directories on PATH, except ccache's directory of compiler symlinks.

    Through such a symlink, ccache would run twice and would hide the real compiler.
    """
    directories = []
    for directory in environ.get("PATH", os.defpath).split(os.pathsep):
        real_paths = (os.path.realpath(os.path.join(directory, name)) for name in _DEFAULT_CXX_NAMES)
        if os.path.isabs(directory) and not any(path.endswith("ccache") for path in real_paths):
            directories.append(Path(directory))
    return directories


def _find_program(name: str | None, environ: Mapping[str, str]) -> Path | None:
    if not name:
        return None
    path = shutil.which(name, path=os.pathsep.join(map(str, _list_path_directories(environ))))
    if path is None:
        return None
    return Path(path).absolute()


def _find_sibling(program: Path, replacements: Mapping[str, str]) -> Path | None:
    """Return the existing file whose name is that of `program` with one of `replacements` applied."""
    for old_name, new_name in replacements.items():
        prefix, separator, suffix = program.name.rpartition(old_name)
        if separator:
            sibling = program.with_name(prefix + new_name + suffix)
            if os.path.exists(sibling):
                return sibling
    return None


def _inspect_compiler(cxx: Path, cc: Path, origin: str) -> Compiler | None:
    macros = run_cached_probe("compiler version", [cxx], lambda: _query_version_macros(cxx))
    # Clang is tested first because it also defines __GNUC__.
    if "__clang_major__" in macros:
        version = tuple(int(macros.get(name, 0)) for name in _CLANG_VERSION_MACROS)
        return Compiler(cxx, cc, "clang", version, origin, openmp_library=_find_openmp_library(cxx))
    if "__GNUC__" in macros:
        version = tuple(int(macros.get(name, 0)) for name in _GCC_VERSION_MACROS)
        return Compiler(cxx, cc, "gcc", version, origin, gcc_toolchain_flags=_query_gcc_toolchain_flags(cxx))
    return None


def _query_version_macros(cxx: Path) -> dict[str, str]:
    definitions = run_captured([cxx, "-E", "-dM", "-x", "c++", os.devnull]).stdout
    return dict(re.findall(r"#define (__GNUC\w*|__clang_\w+) ([0-9]+)$", definitions, re.M))


def _query_gcc_toolchain_flags(gcc: Path) -> tuple[str, ...]:
    options = ("-dumpmachine", "-print-libgcc-file-name", "-print-sysroot")
    target, libgcc, sysroot = run_cached_probe(
        "installation", [gcc], lambda: [run_captured([gcc, option]).stdout.strip() for option in options]
    )
    install_directory = os.path.dirname(os.path.normpath(libgcc))
    if not target or not install_directory:
        return ()
    return (
        # conda's Clang has a configuration file that selects conda's libraries.
        "--no-default-config",
        f"--target={target}",
        f"--sysroot={os.path.normpath(sysroot or '/')}",
        f"--gcc-install-dir={install_directory}",
    )


def _find_openmp_library(clang: Path) -> Path | None:
    prefix = clang.resolve().parent.parent
    for pattern in ("lib*/libomp.so", "lib*/*-linux-gnu/libomp.so"):
        matches = glob_sorted(prefix, pattern)
        if matches:
            return matches[0]
    return None
