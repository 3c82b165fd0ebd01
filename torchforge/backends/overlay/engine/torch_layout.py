"""The facts about PyTorch that the overlay hard-codes.

Anything that the tree's CMake files, its generators or the wheel can report is read from those instead.
`benchmarks/drift_overlay.py` checks these values against a configured source build.
"""

from __future__ import annotations

import re
from typing import NamedTuple

PACKAGE = "torch"
PYTHON_PACKAGES = ("torch", "torchgen", "functorch")
# These are used directly from the wheel, because its libraries locate each other relative to their real directory.
WHEEL_DIRECTORIES = ("torch/lib", "torch/bin", "torch/share", "torch/include", "torch/test")

# A library is identified by its CMake target. These have special roles; the others come from the CMake files.
C10 = "c10"
C10_CUDA = "c10_cuda"
CPU = "torch_cpu"
PYTHON = "torch_python"
LIBRARY_FILES = ("torch/lib/lib{}.so", "torch/{}.*so", "{}/_C.*so")
"""Glob patterns below site-packages for the file of a target."""

FIRST_CXX20_RELEASE = (2, 12)
SOURCE_SUFFIXES = (".cpp", ".cc", ".cu", ".c")
CUDA_SOURCE = re.compile(r"\.cu$|/(cuda|cudnn)/|CUDA[^/]*$")
"""A new source with such a path is not part of a wheel without CUDA."""
HEADER_SUFFIXES = (".h", ".hpp", ".cuh", ".inl", ".inc", ".tcc", ".def")
NATIVE_DIRECTORIES = (
    "aten/",
    "c10/",
    "caffe2/",
    "functorch/csrc/",
    "torch/csrc/",
    "torch/lib/",
    "torch/headeronly/",
    "torch/nativert/",
)
WATCHED_PATHS = (
    *("aten", "c10", "caffe2", "cmake", "third_party", "tools", *PYTHON_PACKAGES),
    *("CMakeLists.txt", "build_variables.bzl", "version.txt"),
)
"""The top-level files and directories whose changes can affect the wheel."""

IRRELEVANT_FILE = re.compile(
    r"(^|/)(tests?|benchmarks?|docs|examples|__pycache__)/|_test\.(cpp|cc|cu)$|\.(md|rst|orig|rej|swp|bak)$|~$"
    r"|(^|/)(\.[^/]*|#[^/]*#|BUILD[^/]*|BUCK[^/]*|TARGETS|LICENSE[^/]*)$|\.BUILD$|(?<!^build_variables)\.bzl$"
    r"|^tools/|^cmake/[^/]*\.cmake\.in$"
)
OTHER_BACKEND = re.compile(
    r"(?<!torch/csrc)/(mps|metal|vulkan)/(?!Context\.cpp)|/(hip|xpu|coreml)/|/ATen/miopen/|\.(mm|metal|hip|glsl)$"
    r"|^third_party/(xpu|kleidiai|composable_kernel|aiter|VulkanMemoryAllocator|mimalloc|googletest|benchmark)\b"
)
# A source build generates code from these files that is compiled into the entire wheel.
FIXED_INPUT = re.compile(r"\.(proto|fbs|lds|in)$|^version\.txt$")
THIRD_PARTY_DIRECTORY = "third_party/"
THIRD_PARTY_PREFIXES = (THIRD_PARTY_DIRECTORY, "aten/src/ATen/native/quantized/cpu/qnnpack/")
HEADER_ONLY_SUBMODULES = ("cutlass", "cudnn_frontend", "pocketfft", "cpp-httplib", "eigen")
"""Third-party directories whose headers the wheel does not ship and only PyTorch's own sources compile."""
CMAKE_MODULES = "cmake/Modules"
BUILD_FILE = re.compile(r"(^|/)CMakeLists\.txt$|\.cmake$|^build_variables\.bzl$")
SEPARATE_PROGRAM = re.compile(r"^torch/csrc/stub\w*\.c$|^torch/lib/libshm/manager\.cpp$|^functorch/.*\.c$")


class GeneratorScript(NamedTuple):
    """Identifies a generator among CMake's custom commands, which supply its other arguments."""

    script: str
    added_arguments: tuple[str, ...]
    """They redirect the output that would go into the checkout. `/@build` is the output directory."""
    removed_options: tuple[str, ...] = ()
    header_pattern: str = ""
    """Matches the `#include` names of its headers. Empty for a generator that writes no C++."""


ATEN = "aten"
AUTOGRAD = "autograd"
STUBS = "stubs"
CHECKED_HEADERS = "torch/csrc/inductor/aoti_torch/generated"
"""torchgen compares the tracked headers in this directory with its own, and reads them from its output directory."""
GENERATORS = {
    # CMake runs it once for each value of --generate. One run for both parses the operators only once.
    ATEN: GeneratorScript(
        script="torchgen/gen.py",
        added_arguments=(f"--aoti-install-dir=/@build/{CHECKED_HEADERS}", "--generate", "headers", "sources"),
        removed_options=("--generate", "--output-dependencies"),
        header_pattern=r"ATen/(ops/)?\w+\.h",
    ),
    AUTOGRAD: GeneratorScript(
        script="tools/setup_helpers/generate_code.py",
        added_arguments=("--gen-dir=/@build",),
        header_pattern=r"torch/csrc/\w+/generated/.*",
    ),
    STUBS: GeneratorScript(script="tools/pyi/gen_pyi.py", added_arguments=("--out=/@build",)),
}
GENERATOR_TEMPLATE = re.compile(r"/templates/")
CXX_GENERATORS = (ATEN, AUTOGRAD)
IN_TREE_BUILD_OUTPUT = re.compile(r"^torch/(csrc/.+/generated/|include|share|lib/(?!libshm))")
UFUNC_DIRECTORY = "aten/src/ATen/native/ufunc/"
UNCOMPILED_OUTPUT = re.compile(r"Everything\.cpp$|/templates/")
UNOPTIMIZED_SOURCES = ("/RegisterSchema.cpp", "/ATenOpList.cpp")
"""These only run at import, and the optimiser would spend a minute on their thousands of lines."""
INTERNED_STRINGS = "aten/src/ATen/core/aten_interned_strings.h"
INTERNED_STRING_HEADERS = (INTERNED_STRINGS, "aten/src/ATen/core/interned_strings.h")
"""Their entries expand to strings and constants, and do not refer to any declaration with the same name."""
STRUCTURED_PREFIX = "structured_"
"""`TORCH_IMPL_FUNC(name)` defines a method of the class that has this prefix and `name`."""
KERNEL_REGISTRATION_SYMBOL = "_ZNR5torch7Library5_implEPKcONS_11CppFunctionENS_17_RegisterOrVerifyE"
"""`torch::Library::_impl`, which every `m.impl(...)` calls."""

WHEEL_INCLUDE_ROOTS = ("", "torch/csrc/api/include", "kineto")
"""The include directories below the wheel's `torch/include`."""
SUBPROJECT_INCLUDE_ROOTS = ("include", "src", "")
"""The first of these that exists is the include directory of a submodule that CMake builds."""
COMMON_HEADERS = ("fmt/format.h",)
"""Many sources include these, so their submodules are fetched before any edit needs them."""
HEADER_ALIASES = {"cute": "cutlass", "oneapi": "dnnl.h"}
"""For a header directory that neither a submodule's name nor a `find_path` identifies, a header in its submodule."""
BUNDLED_CUDA_INCLUDES = (
    "nvidia/cudnn/include",
    "nvidia/nccl/include",
    "nvidia/nvshmem/include",
    "cusparselt/include",
    "nvidia/cusparselt/include",
)
"""Directories below site-packages whose headers must match the libraries that the wheel loads."""
FALLBACK_CUDA_INCLUDES = ("nvidia/*/include", "triton/backends/nvidia/include")
"""Glob patterns below site-packages. They follow a toolkit's directories, and let host code compile without one."""
PYTHON_HEADER = re.compile(r"Python\.h|pybind11/")
# Headers that CMake configures and a wheel may not ship. Each template is on the include path, with `.in` appended.
ONEDNN_VERSION_HEADER = "oneapi/dnnl/dnnl_version.h"
CONFIGURED_HEADERS = ("caffe2/core/macros.h", "gloo/config.h", "oneapi/dnnl/dnnl_config.h", ONEDNN_VERSION_HEADER)
SHIPPED_CONFIGURED_HEADERS = (
    "ATen/Config.h",
    "ATen/cuda/CUDAConfig.h",
    "c10/macros/cmake_macros.h",
    "torch/headeronly/macros/cmake_macros.h",
    "caffe2/core/macros.h",
)
# If these headers are unavailable, STUB_HEADER_FILE provides the declarations that most sources use. A source that
# matches NAME_MISSING_FROM_STUB needs the real headers.
STUBBED_HEADERS = ("fbgemm/Fbgemm.h", "fbgemm/FbgemmConvert.h", "fbgemm/FbgemmI64.h")
STUB_HEADER_FILE = "fbgemm_declarations.h"
NAME_MISSING_FROM_STUB = re.compile(
    r"fbgemm::(?!fbgemmSupportedCPU|transpose_simd|float16\b|Float(16)?ToFloat(16)?_simd|matrix_op_t|cblas_gemm_i64_)"
)
# Recent wheels wrap each header in this condition during packaging.
HEADER_WRAPPING = re.compile(
    rb"\A#if !defined\(TORCH_STABLE_ONLY\)[^\n]*\n(.*)\n#else\n#error [^\n]*\n#endif[^\n]*\n?\Z", re.S
)

# The CPU variants of a kernel, least capable first. This is also the link order.
VARIANT_FLAGS = {
    "DEFAULT": (),
    "AVX2": ("-mavx2", "-mfma", "-mf16c"),
    "AVX512": ("-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mfma", "-mf16c"),
}
VARIANT_CPU_FEATURES = {
    "DEFAULT": set(),
    "AVX2": {"avx2", "fma"},
    "AVX512": {"avx512vl", "avx512bw", "avx512dq", "fma"},
}
# The dispatch slot of this variant is empty unless the kernel uses the macro, and the preceding variant runs instead.
OPT_IN_VARIANT = "AVX512"
OPT_IN_MACRO = "ALSO_REGISTER_AVX512_DISPATCH"
KERNEL_SOURCE = re.compile(r"^aten/src/ATen/(native/(cpu|quantized/cpu/kernels)/|UfuncCPUKernel_)[^/]+\.cpp$")
DISPATCH_SLOT = re.compile(r"(_ZN2at6native12DispatchStubI.*E)(?:7DEFAULT|4AVX2|6AVX512)E")
# The namespaces of templates that every source instantiates and no source owns.
COMMON_TEMPLATES = (("c10",), ("at", "vec"), ("pybind11",), ("fmt",), ("thrust",), ("at_cuda_detail",), ("Eigen",))

FLAGS_MARKER = b"-fvisibility-inlines-hidden"
"""Identifies the string in torch_cpu that records the compiler flags."""
RETAINED_FLAG = re.compile(r"-D|-f(abi-version|visibility-inlines-hidden|aligned-new|no-math-errno|no-trapping-math)")
# Of the flags that CMake gives a target or nvcc, those that affect the generated code.
TARGET_OPTION = re.compile(r"-fvisibility=\w+|-fno-strict-aliasing|-m(avx\w*|fma|f16c)")
CUDA_OPTION = re.compile(r"-D\w+(=\w+)?|--expt-[\w-]+|-Wno-deprecated-gpu-targets")
CUDA_FLAG_VARIABLES = ("CMAKE_CUDA_FLAGS", "CUDA_NVCC_FLAGS")
# The first comes from a submodule's target. Without the second, NumPy declares its table of functions hidden, and the
# overlay cannot share the wheel's.
EXTRA_DEFINITIONS = ("FMT_HEADER_ONLY=1", "NPY_API_SYMBOL_ATTRIBUTE=")
OMITTED_DEFINITIONS = ("IDEEP_USE_MKL",)
"""It makes ideep include MKL's headers, for one function that PyTorch does not call."""
# Macros that CMake defines if a trial link finds a function. The wheel then has that symbol.
DEFINITION_IF_SYMBOL = {
    "MKL_HAS_SBGEMM": "cblas_gemm_bf16bf16f32",
    "MKL_HAS_SHGEMM": "cblas_gemm_f16f16f32",
    "BLAS_HAS_SBGEMM": "sbgemm_",
    "BLAS_HAS_SHGEMM": "shgemm_",
}
# Macros whose value the build computes, each with the library and the pattern of the string that contains the value.
DEFINITION_FROM_STRING = {
    "CUDA_ARCH_FLAGS": (PYTHON, rb"\0(sm_[0-9]+[af]?(?: (?:sm|compute)_[0-9]+[af]?)*)\0"),
}
EVIDENCE_LIBRARIES = (C10, CPU, "torch_cuda")
# Options that a wheel does not record. Each is on if its pattern matches the name of a library in the wheel, or of a
# source or dependency of EVIDENCE_LIBRARIES.
OPTION_EVIDENCE = {
    "USE_FLASH_ATTENTION": r"flash_api\.cpp",
    "USE_MEM_EFF_ATTENTION": r"cutlassF_\w+\.cu",
    "USE_ITT": r"itt_wrapper\.cpp",
    "USE_LIBUV": r"uv-common\.c",
    "USE_MIMALLOC": r"alloc-aligned\.c",
    "USE_LLVM": r"LLVMContext\.cpp",
    "USE_NCCL_EP": r"_nccl_ep\..*so",
    "USE_SYSTEM_NCCL": r"libnccl\.so.*",
    "USE_CUFILE": r"libcufile\b.*",
    "USE_CUDSS": r"libcudss\b.*",
    "USE_CUSPARSELT": r"libcusparseLt\b.*",
    "USE_NVSHMEM": r"libtorch_nvshmem\b.*",
    "BUILD_LAZY_CUDA_LINALG": r"libtorch_cuda_linalg\.so",
    "BUILD_ONEDNN_GRAPH": r"LlgaTensorImpl\.cpp",
    "GLOO_USE_CUDA": r"cuda_private\.cu",
    "GLOO_USE_IBVERBS": r"memory_region\.cc",
    "GLOO_HAVE_TRANSPORT_IBVERBS": r"memory_region\.cc",
    "GLOO_HAVE_TRANSPORT_TCP": r"listener\.cc|loop\.cc",
    "GLOO_HAVE_TRANSPORT_TCP_TLS": r"openssl\.cc",
}
OPTION_IF_SYMBOL = {
    "DNNL_EXPERIMENTAL_SPARSE": "dnnl_memory_desc_get_size_v2",
    "DNNL_EXPERIMENTAL_UKERNEL": "dnnl_brgemm_create",
    "ONEDNN_BUILD_GRAPH": "dnnl_graph_graph_create",
}
# Options that are on if a macro is defined and nonzero.
OPTION_IF_MACRO = {
    **{f"USE_{name}": f"USE_C10D_{name}" for name in ("GLOO", "NCCL", "MPI", "UCC")},
    **{f"USE_{name}": f"USE_{name}" for name in ("DISTRIBUTED", "TENSORPIPE", "KINETO", "FBGEMM", "XNNPACK")},
    "USE_PYTORCH_QNNPACK": "USE_PYTORCH_QNNPACK",
    "USE_MKLDNN": "AT_MKLDNN_ENABLED",
    "USE_CUDNN": "AT_CUDNN_ENABLED",
    "CAFFE2_USE_CUDNN": "AT_CUDNN_ENABLED",
    "USE_MAGMA": "AT_MAGMA_ENABLED",
    "USE_NNPACK": "AT_NNPACK_ENABLED",
    "CAFFE2_USE_MKL": "AT_MKL_ENABLED",
    "USE_NUMA": "C10_USE_NUMA",
}
COMMON_WHEEL_OPTIONS = {
    **dict.fromkeys(("UNIX", "LINUX", "CPU_INTEL", "BUILD_PYTHON", "BUILD_SHARED_LIBS", "USE_NUMPY"), "ON"),
    "CMAKE_SYSTEM_NAME": "Linux",
    "CMAKE_SYSTEM_PROCESSOR": "x86_64",
    "CMAKE_BUILD_TYPE": "Release",
    "CMAKE_CXX_COMPILER_ID": "GNU",
    "CMAKE_C_COMPILER_ID": "GNU",
    "CMAKE_COMPILER_IS_GNUCXX": "ON",
    "BUILD_TEST": "OFF",
    "BUILD_LIBTORCHLESS": "OFF",
    "INTERN_BUILD_ATEN_OPS": "ON",
    "DNNL_CPU_RUNTIME": "OMP",
    "DNNL_CPU_THREADING_RUNTIME": "OMP",
    "DNNL_GPU_RUNTIME": "NONE",
    "DNNL_GPU_VENDOR": "NONE",
}
SWITCH_NAME = re.compile(r"(USE|BUILD|INTERN|CAFFE2_USE|ATEN|STATIC|TRACING|NO)_\w+")
"""A CMake variable with such a name is off unless a command sets it. Any other is unknown."""
OTHER_PLATFORM_OPTION = re.compile(
    r"(\w*_)?(ROCM|HIP|XPU|XCCL|SYCL|MPS|METAL|VULKAN|COREML|MOBILE|IOS|ANDROID|WIN32|MSVC|APPLE|EMSCRIPTEN|CYGWIN|MINGW"
    r"|AARCH64|ARM|NEON|ASIMD|ACL|KLEIDIAI|VSX|ZVECTOR|SVE[0-9]*|POWER|ASAN|TSAN)(_\w*)?|BUILD_LITE_INTERPRETER|SELECTED_OP_LIST"
)
"""A CMake variable with such a name is off in every supported wheel, even if a command sets it."""
PLATFORM_MACROS = {
    **dict.fromkeys(("__linux__", "__unix__", "__x86_64__", "__GLIBC__", "__GLIBCXX__", "_OPENMP"), "1"),
    "__GNUC__": "12",
}
