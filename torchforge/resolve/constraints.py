"""The constraints on one toolkit, library or compiler. Each check yields an error for each violated constraint."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from torchforge.checkout.path_validation import check_path_characters
from torchforge.checkout.tree import Checkout
from torchforge.common.errors import Finding
from torchforge.common.versions import Version, exceeds_series, format_version
from torchforge.discovery.compilers import Compiler
from torchforge.discovery.libraries import Library
from torchforge.discovery.toolkits import COMPONENT_HEADERS, Toolkit

# The resolver recognizes two kinds of fix by these prefixes.
ADD_TO_TOOLKIT_FIX_PREFIX = "Add its development package to the toolkit"
PIP_FIX_PREFIX = "Run: pip install 'cuda-toolkit"

PIP_COMPILER_EXTRAS = ("nvcc", "crt", "nvvm", "cccl", "cudart")
"""The extras of `cuda-toolkit` that compile a kernel."""
_PIP_LIBRARY_EXTRAS = (
    "nvrtc",
    "nvml",
    "profiler",
    "cupti",
    "cublas",
    "cufft",
    "cufile",
    "curand",
    "cusolver",
    "cusparse",
)
_REPLACE_TOOLKIT_FIX = "Install a complete, compatible toolkit, and specify it with `--cuda DIR`."
_CXX_PROGRAM_BY_FAMILY = {"gcc": "g++", "clang": "clang++"}


def check_toolkit(
    toolkit: Toolkit, checkout: Checkout, preset_version: Version, *, needs_libraries: bool = True
) -> Iterator[Finding]:
    """Check `toolkit` against `checkout` and against `preset_version`, which is empty if the preset accepts any.

    Without `needs_libraries`, nvcc and the runtime's headers suffice.
    """
    if not toolkit.version:
        yield _create_error("toolkit-broken", f"{toolkit.nvcc} does not run.", _REPLACE_TOOLKIT_FIX)
        return
    yield from _check_path(toolkit.root, "The toolkit's")
    if preset_version and toolkit.version[:2] != preset_version:
        matching_base = f"cu{toolkit.version[0]}{toolkit.version[1]}"
        required = f"CUDA {format_version(preset_version)}"
        yield _create_error(
            "toolkit-not-the-presets",
            f"{toolkit} is not the {required} that the preset requires.",
            f"Specify a {required} toolkit with `--cuda DIR`, or use a {matching_base} preset.",
        )
    yield from _check_toolkit_files(toolkit, checkout, needs_libraries=needs_libraries)
    yield from _check_toolkit_version(toolkit, checkout)


def _check_toolkit_files(toolkit: Toolkit, checkout: Checkout, *, needs_libraries: bool) -> Iterator[Finding]:
    pip_fix = _get_pip_fix(toolkit, PIP_COMPILER_EXTRAS + (_PIP_LIBRARY_EXTRAS if needs_libraries else ()))
    if not toolkit.header_version or (needs_libraries and not toolkit.has_own_headers):
        yield _create_error("toolkit-broken", f"{toolkit} has no cuda.h.", _REPLACE_TOOLKIT_FIX)
    elif toolkit.header_version != toolkit.version[:2]:
        yield _create_error(
            "mixed-cuda-toolkits",
            f"{toolkit} has the headers of CUDA {format_version(toolkit.header_version)}.",
            pip_fix or "Reinstall it with every package at one version (in conda, pin `cuda-version`).",
        )
    if not needs_libraries:
        return
    required_components = [name for name in COMPONENT_HEADERS if checkout.links_cuda_component(name)]
    missing = [name for name in required_components if name not in toolkit.components]
    missing += [header for header in checkout.cuda_headers if header not in toolkit.standalone_headers]
    if missing:
        yield _create_error(
            "cuda-dev-headers-missing",
            f"{toolkit} lacks the headers or library of {', '.join(missing)}.",
            pip_fix
            or "Install its development packages (`cuda-libraries-dev`, `cuda-nvml-dev`), "
            f"or NVIDIA's pip packages of CUDA {format_version(toolkit.version[:2])} into the target Python, "
            "or specify a complete toolkit with `--cuda DIR`.",
        )


def _check_toolkit_version(toolkit: Toolkit, checkout: Checkout) -> Iterator[Finding]:
    release = f"{checkout.package} {format_version(checkout.version[:2])}"
    min_version = checkout.version_constraints.min_versions.get("cuda", ())
    if toolkit.version < min_version:
        cause = f"{toolkit} is too old: {release} needs {format_version(min_version)} or newer."
        yield _create_error("cuda-too-old", cause, _REPLACE_TOOLKIT_FIX)
    max_series = checkout.version_constraints.max_versions.get("cuda", ())
    if exceeds_series(toolkit.version, max_series):
        yield _create_error(
            "pytorch-too-old-for-cuda",
            f"{toolkit} is too new: {release} builds with {format_version(max_series)}.x at most.",
            "Specify an older toolkit with `--cuda DIR`, or check out a newer PyTorch.",
        )


def check_library(library: Library, checkout: Checkout, processor: str, toolkit: Toolkit | None) -> Iterator[Finding]:
    """Check that `library` is complete and is compatible with `checkout`, `processor` and `toolkit`."""
    spec = library.spec
    missing_files = []
    if library.include_dir is None:
        missing_files.append(spec.header)
    missing_files += [f"lib{component}" for component in spec.components if component not in library.files]
    if missing_files:
        yield _create_error(
            "library-incomplete",
            f"{library} lacks {', '.join(missing_files)}.",
            "Install its development package, so that the headers and the library are under one prefix. "
            + _get_replace_library_fix(library),
        )
        return
    yield from _check_path(library.root, f"{spec.title}'s")
    yield from _check_library_binary(library, processor)
    if toolkit:
        yield from _check_library_cuda_version(library, toolkit)
    yield from _check_library_version(library, checkout)


def _check_library_binary(library: Library, processor: str) -> Iterator[Finding]:
    fix = _get_replace_library_fix(library)
    if library.binary is None:
        yield _create_error("library-symlink-wrong", f"{library.main_file} is a dangling link or not a library.", fix)
    elif library.binary.processor != processor:
        cause = f"{library.main_file} is for {library.binary.processor}, and this machine is {processor}."
        yield _create_error("library-for-other-processor", cause, fix)
    common_length = min(len(library.version), len(library.binary_version))
    if library.version[:common_length] != library.binary_version[:common_length]:
        yield _create_error(
            f"{library.name}-header-library-mismatch",
            f"{library} has headers of {format_version(library.version)} "
            f"and a library of {format_version(library.binary_version)}.",
            f"Reinstall it so that both are from one release. {fix}",
            evidence=f"{library.include_dir} and {library.main_file}",
        )


def _check_library_cuda_version(library: Library, toolkit: Toolkit) -> Iterator[Finding]:
    if library.cuda_version and library.cuda_version[0] != toolkit.version[0]:
        yield _create_error(
            "magma-for-other-cuda" if library.name == "magma" else "library-for-other-cuda",
            f"{library} was built for CUDA {format_version(library.cuda_version)}, "
            f"and the toolkit is {format_version(toolkit.version[:2])}.",
            f"Install a {library.spec.title} built for CUDA {toolkit.version[0]}. {_get_replace_library_fix(library)}",
            evidence=f"{library.main_file.name}: {library.cuda_evidence}",
        )


def _check_library_version(library: Library, checkout: Checkout) -> Iterator[Finding]:
    name = library.name
    version = format_version(library.version)
    min_version = checkout.version_constraints.min_versions.get(name, ())
    if library.version and library.version < min_version:
        cause = f"{library} is {version}, and this checkout needs {format_version(min_version)} or newer."
        yield _create_error(f"{name}-too-old", cause, _get_replace_library_fix(library))
    max_series = checkout.version_constraints.max_versions.get(name, ())
    if exceeds_series(library.version, max_series):
        cause = f"{library} is {version}, and this checkout builds with {format_version(max_series)}.x at most."
        yield _create_error(f"{name}-version-unsupported", cause, _get_replace_library_fix(library))


def check_library_capabilities(library: Library, capabilities: Sequence[Version]) -> Iterator[Finding]:
    """Check that `library` supports each of the compute `capabilities` that the build is for."""
    name = library.name
    for requirement in library.spec.capability_requirements:
        unsupported = [capability for capability in capabilities if capability < requirement.min_capability]
        if library.version < requirement.library_version or not unsupported:
            continue
        fix = f"Omit that architecture, or build without it: `--{name} off`."
        if requirement.library_version:
            fix = (
                f"Specify a {library.spec.title} older than {format_version(requirement.library_version)} "
                f"with `--{name} DIR`, omit that architecture, or build without it: `--{name} off`."
            )
        evidence = ""
        if library.version:
            evidence = f"It is version {format_version(library.version)}."
        cause = (
            f"{library} needs compute capability {format_version(requirement.min_capability)} or newer, "
            f"and the build is for {format_version(unsupported[0])}."
        )
        yield _create_error("gpu-arch-dropped-by-library", cause, fix, evidence)


def check_compiler(compiler: Compiler, checkout: Checkout, toolkit: Toolkit | None = None) -> Iterator[Finding]:
    """Check `compiler` against `checkout`, and also as the host compiler of `toolkit` if that is specified."""
    min_version = checkout.version_constraints.min_versions.get(compiler.family, ())
    if compiler.version < min_version:
        yield _create_error(
            "compiler-too-old",
            f"{compiler.cxx} is {compiler}, and this checkout needs {format_version(min_version)} or newer.",
            "Install a newer compiler and specify it in CC and CXX.",
        )
    if toolkit is None:
        return
    max_major = toolkit.max_compiler_majors.get(compiler.family)
    if max_major and compiler.version[0] > max_major:
        program = f"{_CXX_PROGRAM_BY_FAMILY[compiler.family]}-{max_major}"
        yield _create_error(
            "host-compiler-too-new",
            f"{compiler.cxx} is {compiler}, and {toolkit} accepts {compiler.family} {max_major} at most.",
            f"Install {program}: forge finds it when CC and CXX are unset, or specify it with `-D CXX={program}`.",
        )


def _check_path(root: Path, owner: str) -> Iterator[Finding]:
    error = check_path_characters(root, owner, "Move it, or specify a symlink to it whose path has no such character.")
    if error:
        yield error


def _get_replace_library_fix(library: Library) -> str:
    return f"Specify another installation with `--{library.name} DIR`, or build without it: `--{library.name} off`."


def _get_pip_fix(toolkit: Toolkit, extras: Sequence[str]) -> str:
    """Return the command that installs `extras` at one version, or "" if `toolkit` is not from pip."""
    if not toolkit.is_from_pip:
        return ""
    version = format_version(toolkit.header_version or toolkit.version[:2])
    return f"{PIP_FIX_PREFIX}[{','.join(extras)}]=={version}.*'"


def _create_error(kind: str, cause: str, fix: str, evidence: str = "") -> Finding:
    return Finding(kind, "error", cause, evidence, fix)
