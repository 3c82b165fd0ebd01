"""The variables that users set for `setup.py`, grouped by their meaning to forge."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from torchforge.common.errors import ForgeError
from torchforge.common.libraries import LIBRARY_SPECS
from torchforge.common.redaction import REDACTED, contains_secret
from torchforge.settings.layer import make_path_absolute, make_program_absolute

# By dependency, the variables that specify its directories. Each tuple of synonyms in this module is in descending
# priority.
ROOT_VARIABLES = {
    "cuda": ("CUDA_HOME", "CUDA_PATH", "CUDA_TOOLKIT_ROOT_DIR", "CUDAToolkit_ROOT", "CUDA_BIN_PATH"),
    **{name: spec.root_variables for name, spec in LIBRARY_SPECS.items()},
}
INCLUDE_VARIABLES = {name: spec.include_variables for name, spec in LIBRARY_SPECS.items()}
LIBRARY_VARIABLES = {name: spec.library_variables for name, spec in LIBRARY_SPECS.items()}
DEPENDENCY_PATH_VARIABLES = frozenset[str]().union(
    *ROOT_VARIABLES.values(), *INCLUDE_VARIABLES.values(), *LIBRARY_VARIABLES.values()
)
NVCC_VARIABLES = ("CMAKE_CUDA_COMPILER", "CUDACXX", "CUDA_NVCC_EXECUTABLE")
COMPILER_VARIABLES = {
    "cc": ("CMAKE_C_COMPILER", "CC"),
    "cxx": ("CMAKE_CXX_COMPILER", "CXX"),
    "cuda_host": ("CMAKE_CUDA_HOST_COMPILER", "CUDAHOSTCXX", "CUDA_HOST_COMPILER"),
}
VARIANT_VARIABLE = "PYTORCH_VARIANT"
JOB_COUNT_VARIABLES = ("MAX_JOBS", "CMAKE_BUILD_PARALLEL_LEVEL")
# The CMAKE_BUILD_TYPE that each of setup.py's switches selects.
BUILD_TYPE_SWITCHES = {"DEBUG": "Debug", "REL_WITH_DEB_INFO": "RelWithDebInfo"}

# Compilers, CMake or the checkout's scripts read these from the environment, so they go into the preset's environment.
BUILD_ENVIRONMENT_VARIABLES = (
    "CFLAGS", "CXXFLAGS", "CUDAFLAGS", "LDFLAGS", "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH",
    "TORCH_NVCC_FLAGS", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "PYTORCH_BUILD_VERSION", "PYTORCH_BUILD_NUMBER",
    "ATEN_AVX512_256", "ATEN_STATIC_CUDA", "GENERIC_BLAS_LIBRARIES", "TH_BINARY_BUILD", "ACL_ROOT_DIR",
)  # fmt: skip
# setup.py forwards these to CMake as cache variables.
_FORWARDED_VARIABLES = (
    "BLAS", "WITH_BLAS", "MKL_THREADING", "MKLDNN_CPU_RUNTIME", "ATEN_THREADING", "INSTALL_TEST", "WERROR",
    "INTEL_OMP_DIR", "ONNX_ML", "ONNX_NAMESPACE", "OPENSSL_ROOT_DIR", "SELECTED_OP_LIST", "STATIC_DISPATCH_BACKEND",
    "TRACING_BASED", "UBSAN_FLAGS", "CUDA_SEPARABLE_COMPILATION", "CAFFE2_STATIC_LINK_CUDA", "DEBUG_CUDA",
    "FLASH_ATTENTION_MAX_JOBS", "TORCH_CUDA_ARCH_LIST",
)  # fmt: skip
# setup.py forwards these under another name.
RENAMED_VARIABLES = {
    "USE_CUDA_STATIC_LINK": "CAFFE2_STATIC_LINK_CUDA",
    "_GLIBCXX_USE_CXX11_ABI": "GLIBCXX_USE_CXX11_ABI",
}
# The variables that the user cannot set, each with the reason.
RESERVED_VARIABLES = {
    "CMAKE_INSTALL_PREFIX": "torch finds its libraries only inside its package directory",
    "CMAKE_GENERATOR": "forge builds with Ninja",
    "CMAKE_PROJECT_INCLUDE": "forge injects its CMake modules through it",
    "CMAKE_CUDA_ARCHITECTURES": "PyTorch reads TORCH_CUDA_ARCH_LIST instead",
    "CMAKE_FRESH": "`forge configure --fresh` does that",
    "CMAKE_ONLY": "`forge configure` does that",
    "CMAKE_ARGS": "`forge configure -D` takes CMake variables",
    "Python_EXECUTABLE": "`--python` specifies the target Python",
    "PYTHON_EXECUTABLE": "`--python` specifies the target Python",
}

_PROGRAM_VARIABLES = frozenset(NVCC_VARIABLES).union(*COMPILER_VARIABLES.values())
_SETTING_NAMES = DEPENDENCY_PATH_VARIABLES.union(
    _PROGRAM_VARIABLES,
    [VARIANT_VARIABLE],
    JOB_COUNT_VARIABLES,
    BUILD_TYPE_SWITCHES,
    BUILD_ENVIRONMENT_VARIABLES,
    _FORWARDED_VARIABLES,
    RENAMED_VARIABLES,
)
_SETTING_NAME_PATTERN = re.compile(r"(USE|BUILD|CMAKE)_\w+|\w+EXITCODE(__TRYRUN_OUTPUT)?", re.ASCII)
# CI services and conda-build set these. Their values change with each run, which would force a reconfigure.
_CI_VARIABLE_PATTERN = re.compile(
    r"BUILD_(ID|NUMBER|URL|TAG|CAUSE\w*|DISPLAY_NAME|TIMESTAMP|USER\w*|DATE|DIR|PREFIX|ENVIRONMENT|REASON"
    r"|(BUILD|SOURCE|REPOSITORY|REQUESTED|DEFINITION|QUEUED|ARTIFACT|BINARIES|STAGING|CONTAINER)[A-Z_]+)"
)
# A boolean, or a value that is short enough to be a misspelled one.
_BOOLEAN_LIKE_PATTERN = re.compile(r"[A-Za-z]{0,8}|[0-9]{1,3}")


def get_setting_names() -> frozenset[str]:
    """Return the settings that are recognized by their exact name and not by a pattern."""
    return _SETTING_NAMES


def is_setting(name: str) -> bool:
    """Return whether the environment variable `name` is a build setting."""
    if name in _SETTING_NAMES:
        return True
    return bool(_SETTING_NAME_PATTERN.fullmatch(name) and not _CI_VARIABLE_PATTERN.fullmatch(name))


def read_environment_settings(
    environ: Mapping[str, str], base_directory: Path, is_declared: Callable[[str], bool] = lambda name: False
) -> dict[str, str]:
    """Return the non-empty settings in `environ`, with absolute paths and with REDACTED for each possible secret.

    `is_declared` returns whether the checkout's CMake files use a name. It is called only for a value that is not a
    boolean, because it reads those files.
    """
    raw_settings = {name: value for name, value in sorted(environ.items()) if value and is_setting(name)}
    settings = make_variables_absolute(raw_settings, base_directory)
    for name, value in raw_settings.items():
        if _is_possible_secret(name, value, is_declared):
            settings[name] = REDACTED
    return settings


def _is_possible_secret(name: str, value: str, is_declared: Callable[[str], bool]) -> bool:
    # Most USE_* and BUILD_* options are booleans. Another kind of value belongs to another program, unless the checkout
    # uses that name, as it does USE_LLVM.
    is_boolean_option = name.startswith(("USE_", "BUILD_")) and name not in _SETTING_NAMES
    if is_boolean_option and not _BOOLEAN_LIKE_PATTERN.fullmatch(value.strip()) and not is_declared(name):
        return True
    return contains_secret(name, value)


def make_variables_absolute(variables: Mapping[str, str], base_directory: Path) -> dict[str, str]:
    """Return `variables` with each path resolved against `base_directory`, so that it is valid from any directory."""
    result = dict(variables)
    for name, value in variables.items():
        if value and name in DEPENDENCY_PATH_VARIABLES:
            result[name] = make_path_absolute(value, base_directory)
        elif name in _PROGRAM_VARIABLES and " " not in value:
            result[name] = make_program_absolute(value, base_directory)
        elif name == "CMAKE_PREFIX_PATH":
            prefixes = re.findall(r"[^:;]+", value)
            result[name] = os.pathsep.join(make_path_absolute(prefix, base_directory) for prefix in prefixes)
    return result


def parse_job_count(text: str, origin: str) -> int:
    if not re.fullmatch(r"0*[1-9][0-9]{0,4}", text.strip()):
        raise ForgeError("bad-setting", f"The job count from {origin} is {text!r}.", fix="Use a positive integer.")
    return int(text)
