"""Check that each library to be linked matches its file name and is from the same release as its headers."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from torchforge.common.errors import Finding
from torchforge.common.versions import Version, format_version, parse_version
from torchforge.diagnose.catalog import create_finding
from torchforge.discovery.binaries import read_binary_info
from torchforge.discovery.layout import find_library, read_header_version
from torchforge.discovery.libraries import Library
from torchforge.discovery.loader import DRIVER_LIBRARIES, trace_load
from torchforge.discovery.symbols import find_strings, get_stub_evidence, has_any_symbol
from torchforge.discovery.toolkits import Toolkit
from torchforge.resolve.plan import Plan
from torchforge.runtime.elf import read_linkage
from torchforge.settings.layer import parse_boolean

# Every release of a library defines at least one of its symbols, and no other library defines any.
_IDENTIFYING_SYMBOLS = {
    "cudart": ("cudaMalloc", "cudaRuntimeGetVersion"),
    "cublas": ("cublasCreate_v2", "cublasSgemm_v2"),
    "cublasLt": ("cublasLtCreate", "cublasLtMatmul"),
    "cufft": ("cufftCreate", "cufftPlan1d", "cufftGetVersion"),
    "curand": ("curandCreateGenerator", "curandGetVersion"),
    "cusparse": ("cusparseCreate", "cusparseGetVersion"),
    "cusolver": ("cusolverDnCreate", "cusolverGetVersion"),
    "nvrtc": ("nvrtcCreateProgram", "nvrtcVersion"),
    "cudnn": ("cudnnCreate", "cudnnGetVersion"),
    "nccl": ("ncclCommInitRank", "ncclAllReduce", "ncclGetVersion"),
    "magma": ("magma_init", "magma_version"),
    "mkl_intel_lp64": ("cblas_sgemm", "MKL_Get_Version"),
    "openblas": ("sgemm_", "cblas_sgemm", "openblas_get_config"),
}
# Since CUDA 11, the SONAMEs of these components have the toolkit's major version. The others have their own versions.
_TOOLKIT_VERSIONED_COMPONENTS = ("cudart", "cublas", "cublasLt", "nvrtc")
_MKL_BUILD_DATE = rb"\x00(20[0-9]{2}[01][0-9][0-3][0-9])\x00"


def check_libraries(plan: Plan, environ: Mapping[str, str]) -> Iterator[Finding]:
    processor = plan.machine.host.processor
    toolkit = plan.selection.toolkit
    if toolkit:
        yield from _check_toolkit_libraries(plan, toolkit)
        yield from _check_toolkit_headers(toolkit)
    for library in plan.selection.libraries.values():
        results = (check_library_file(component, file, processor) for component, file in library.files.items())
        file_findings = [finding for finding in results if finding]
        if file_findings:
            yield from file_findings
            continue
        yield from _check_needed_libraries(plan, library, environ)
        if library.name == "mkl":
            yield from _check_mkl_release(library)


def get_linked_files(plan: Plan) -> dict[str, Path]:
    """Return the library files that the build links, by component name (such as `cublas`)."""
    files = {}
    if plan.selection.toolkit:
        components = plan.selection.toolkit.components
        files = {name: file for name, file in components.items() if plan.checkout.links_cuda_component(name)}
    for library in plan.selection.libraries.values():
        files.update(library.files)
    return files


def check_library_file(component: str, file: Path, processor: str) -> Finding | None:
    """Return a finding unless `file` is the real library `component`, built for `processor`."""
    evidence = ""
    if file.is_symlink():
        evidence = f"It is a symbolic link to {os.path.realpath(file)}."
    binary = read_binary_info(file)
    if binary is None:
        return create_finding("library-symlink-wrong/unreadable", evidence, file=file)
    if binary.processor != processor:
        target = binary.processor
        return create_finding("library-for-other-processor", evidence, file=file, target=target, processor=processor)
    stub_description = get_stub_evidence(file)
    if stub_description:
        return create_finding("cuda-stub-loaded", stub_description, file=file)
    symbols = _IDENTIFYING_SYMBOLS.get(component)
    if symbols and not has_any_symbol(file, symbols):
        return create_finding("library-symlink-wrong", evidence, file=file, symbol=symbols[0])
    return None


def decode_cuda_version(macro_value: int) -> Version:
    """Convert a value of CUDA_VERSION or CUDART_VERSION, such as 12010, to (12, 1)."""
    return macro_value // 1000, macro_value % 1000 // 10


def append_library_path(environ: Mapping[str, str], directories: Iterable[Path]) -> dict[str, str]:
    """Return `environ` with `directories` appended to LD_LIBRARY_PATH."""
    entries = dict.fromkeys([environ.get("LD_LIBRARY_PATH", ""), *map(str, directories)])
    return {**environ, "LD_LIBRARY_PATH": os.pathsep.join(filter(None, entries))}


def _check_toolkit_libraries(plan: Plan, toolkit: Toolkit) -> Iterator[Finding]:
    for component, file in get_linked_files(plan).items():
        if component not in toolkit.components:
            continue
        finding = check_library_file(component, file, plan.machine.host.processor)
        if finding:
            yield finding
        elif component in _TOOLKIT_VERSIONED_COMPONENTS:
            yield from _check_soname_version(file, toolkit)
        yield from _check_static_library(plan, toolkit, component)


def _check_soname_version(file: Path, toolkit: Toolkit) -> Iterator[Finding]:
    soname = read_linkage(file).soname
    version = parse_version(soname.partition(".so")[2])
    if version and version[0] != toolkit.version[0]:
        evidence = f"Its SONAME is {soname}."
        yield create_finding("mixed-cuda-toolkits", evidence, file=file, version=version[0], toolkit=toolkit)


def _check_static_library(plan: Plan, toolkit: Toolkit, component: str) -> Iterator[Finding]:
    is_static_build = _is_cuda_linked_statically(plan)
    archive = find_library(toolkit.library_dirs, component, static=True)
    if not archive:
        if is_static_build and component != "nvrtc":
            yield create_finding("library-symlink-wrong/absent", toolkit=toolkit, archive=f"lib{component}_static.a")
        return
    finding = check_library_file(component, archive, plan.machine.host.processor)
    if finding and is_static_build:
        yield finding
    elif finding:
        # This build does not link the archive, but a later static build or an extension may.
        yield replace(finding, severity="warning")


def _is_cuda_linked_statically(plan: Plan) -> bool:
    settings = plan.settings
    if settings.is_enabled("CAFFE2_STATIC_LINK_CUDA"):
        return True
    return bool(parse_boolean(settings.environment.get("ATEN_STATIC_CUDA", "")))


def _check_toolkit_headers(toolkit: Toolkit) -> Iterator[Finding]:
    if not toolkit.include_dirs:
        return
    header = toolkit.include_dirs[0] / "cuda_runtime_api.h"
    for macro_value in read_header_version([header], ["CUDART_VERSION"]):
        version = decode_cuda_version(macro_value)
        if version != toolkit.version[:2]:
            yield create_finding("mixed-cuda-toolkits", file=header, version=format_version(version), toolkit=toolkit)


def _check_mkl_release(mkl: Library) -> Iterator[Finding]:
    """Compare the build dates in MKL's header and core library, because many releases share one SONAME."""
    assert mkl.include_dir
    library_dates = find_strings(mkl.main_file, _MKL_BUILD_DATE)
    for header_date in read_header_version([mkl.include_dir / "mkl_version.h"], ["__INTEL_MKL_BUILD_DATE"]):
        month_differences = [abs(_count_months(header_date) - _count_months(int(date))) for date in library_dates]
        if month_differences and min(month_differences) > 1:
            evidence = f"The header was built on {header_date}, and the library on {library_dates[-1]}."
            yield create_finding("mkl-version-mismatch", evidence, headers=mkl.include_dir, file=mkl.main_file)


def _count_months(date: int) -> int:
    """Convert `date`, in the form YYYYMMDD, to months since year 0."""
    year, month = divmod(date // 100, 100)
    return year * 12 + month


def _check_needed_libraries(plan: Plan, library: Library, environ: Mapping[str, str]) -> Iterator[Finding]:
    """Check that the loader finds the DT_NEEDED entries of `library`."""
    file = library.main_file
    if not read_linkage(file).needed:
        return
    # The RUNPATH of the built libraries will contain the directories of all linked files.
    loader_environ = append_library_path(environ, (linked.parent for linked in get_linked_files(plan).values()))
    trace = trace_load(plan.machine.python.executable, [f"./{file.name}"], file.parent, loader_environ)
    missing_libraries = [name for name in trace.missing if name not in DRIVER_LIBRARIES]
    if missing_libraries:
        yield create_finding("shared-library-not-found/dependency", file=file, missing=", ".join(missing_libraries))
