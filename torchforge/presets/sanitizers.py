"""Converts the `-asan` and `-ubsan` preset suffixes into compiler flags and libraries for Python to preload."""

from pathlib import Path

from torchforge.common.errors import ForgeError
from torchforge.common.versions import parse_version
from torchforge.discovery.compilers import Compiler
from torchforge.resolve.plan import Plan
from torchforge.tools.process import run_captured

FLAGS_VARIABLE = "FORGE_SANITIZER_FLAGS"
LINK_FLAGS_VARIABLE = "FORGE_SANITIZER_LINK_FLAGS"
PRELOAD_VARIABLE = "FORGE_SANITIZER_PRELOAD"
_FLAGS_BY_SANITIZER = {
    "asan": ("-fsanitize=address",),
    # The vptr check needs the type information of classes that have hidden visibility in PyTorch's libraries.
    "ubsan": ("-fsanitize=undefined", "-fno-sanitize=vptr"),
}
_CLANG_RUNTIME_NAMES = {"asan": "libclang_rt.asan", "ubsan": "libclang_rt.ubsan_standalone"}
_ELF_MAGIC = b"\x7fELF"


def get_sanitizer_variables(plan: Plan) -> dict[str, str]:
    """Return the CMake variables for the sanitizers that `plan` enables. Without any, there are no variables."""
    sanitizers = [name for name in _FLAGS_BY_SANITIZER if plan.settings.is_enabled(f"FORGE_{name.upper()}")]
    compiler = plan.selection.compiler
    if not sanitizers or compiler is None:
        return {}
    flags = [flag for name in sanitizers for flag in _FLAGS_BY_SANITIZER[name]]
    runtimes = [_find_runtime(compiler, name, plan.machine.host.processor) for name in sanitizers]
    link_flags = list(flags)
    if compiler.family == "clang":
        link_flags.append("-shared-libsan")
    link_flags.append(f"-Wl,-rpath,{runtimes[0].parent}")
    preloaded_libraries = []
    if "asan" in sanitizers:
        preloaded_libraries = _list_preloaded_libraries(runtimes[0], compiler, plan.machine.python.prefix)
    return {
        FLAGS_VARIABLE: ";".join([*flags, "-fno-omit-frame-pointer"]),
        LINK_FLAGS_VARIABLE: ";".join(link_flags),
        PRELOAD_VARIABLE: ";".join(map(str, preloaded_libraries)),
    }


def _list_preloaded_libraries(asan_runtime: Path, compiler: Compiler, python_prefix: Path) -> list[Path]:
    """Return the entries of LD_PRELOAD: AddressSanitizer must load first, and resolves C++'s `throw` at startup."""
    libraries = [asan_runtime]
    cxx_runtime = _find_latest_cxx_runtime(compiler, python_prefix)
    if cxx_runtime:
        libraries.append(cxx_runtime)
    for library in libraries:
        if " " in str(library) or ":" in str(library):
            raise ForgeError(
                "sanitizer-unusable",
                f"{library} has to be preloaded, and a path in LD_PRELOAD cannot contain a space or a colon.",
                fix="Use a compiler that is installed under a path without those characters.",
            )
    return libraries


def _find_runtime(compiler: Compiler, sanitizer: str, processor: str) -> Path:
    """Return the shared runtime library of `sanitizer`. Raise ForgeError if `compiler` has none."""
    if compiler.family == "clang":
        stem = _CLANG_RUNTIME_NAMES[sanitizer]
        file_names = [f"{stem}.so", f"{stem}-{processor}.so"]
        fix = "Install compiler-rt (libclang-rt-dev on Debian)."
    else:
        file_names = [f"lib{sanitizer}.so"]
        fix = f"Install your system's lib{sanitizer} package, or libsanitizer in a conda environment."
    for file_name in file_names:
        path = _find_compiler_library(compiler, file_name)
        if path:
            return path
    cause = f"{compiler} ({compiler.cxx}) has no run-time library for -{sanitizer}."
    raise ForgeError("sanitizer-unusable", cause, fix=fix)


def _find_latest_cxx_runtime(compiler: Compiler, python_prefix: Path) -> Path | None:
    """Return the libstdc++ of `compiler` or of `python_prefix`, whichever has the higher version.

    A process loads only one, and the packages of a conda environment may need a later one than the compiler's.
    """
    # Of equal versions, `max` returns the first.
    candidates = [python_prefix / "lib/libstdc++.so.6", _find_compiler_library(compiler, "libstdc++.so.6")]
    libraries = [path.resolve() for path in candidates if path and path.exists()]
    return max(libraries, key=lambda path: parse_version(path.name), default=None)


def _find_compiler_library(compiler: Compiler, file_name: str) -> Path | None:
    """Return the resolved path of the shared library that `compiler` links for `file_name`, or None."""
    path = Path(run_captured([compiler.cxx, f"-print-file-name={file_name}"]).stdout.strip())
    if not (path.is_absolute() and path.is_file()):
        return None
    with path.open("rb") as file:
        if file.read(len(_ELF_MAGIC)) == _ELF_MAGIC:
            return path.resolve()
    # In Red Hat's compilers the file is a linker script that refers to the library.
    for token in path.read_text(errors="replace").replace("(", " ").replace(")", " ").split():
        if ".so" in token and Path(token).is_file():
            return Path(token).resolve()
    return None
