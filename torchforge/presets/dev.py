"""The CMake variables by which a `-dev` preset, or the Clang that it selects, differs from the default build."""

from torchforge.resolve.dev import list_omitted_cpu_variants
from torchforge.resolve.plan import Plan
from torchforge.runtime.launcher.invocation import FAST_DEVICE_CODE_FLAG

# The cached results by which the tree's CMake decides whether to compile kernels for an instruction set.
_INSTRUCTION_SET_CHECKS = ("CXX_{}_FOUND", "CXX_HAS_{}_1", "CXX_HAS_{}_2", "CXX_HAS_{}_3")


def get_dev_variables(plan: Plan) -> dict[str, str]:
    """Return default values, which the user's options override. Those for Clang also apply without `-dev`."""
    variables = _get_openmp_variables(plan) | _get_host_compiler_variables(plan)
    if plan.settings.is_enabled("FORGE_DEV"):
        variables |= _get_instruction_set_variables(plan)
        if plan.selection.toolkit:
            variables["CMAKE_CUDA_FLAGS_RELEASE"] = f"-O0 -DNDEBUG {FAST_DEVICE_CODE_FLAG}"
    return variables


def _get_host_compiler_variables(plan: Plan) -> dict[str, str]:
    """Return the variable for a build that compiles C++ with Clang while nvcc uses GCC."""
    compiler = plan.selection.compiler
    host_compiler = plan.selection.cuda_host_compiler
    if compiler and host_compiler and compiler.family == "clang" and host_compiler.family == "gcc":
        return {"FORGE_GCC_UNDER_NVCC": str(host_compiler.cxx)}
    return {}


def _get_openmp_variables(plan: Plan) -> dict[str, str]:
    """Return the variables that select Clang's OpenMP runtime."""
    compiler = plan.selection.compiler
    if compiler is None or compiler.openmp_library is None or not plan.settings.is_enabled("USE_OPENMP", default=True):
        return {}
    runtime = str(compiler.openmp_library)
    variables = {"FORGE_OPENMP": runtime, "OpenMP_libomp_LIBRARY": runtime}
    if "mkl" in plan.selection.libraries:
        # A process that loads a second OpenMP runtime aborts.
        variables["MKL_LIBRARIES_iomp5_LIBRARY"] = runtime
    return variables


def _get_instruction_set_variables(plan: Plan) -> dict[str, str]:
    """Return the variables that disable the vectorized CPU kernels which a `-dev` build omits."""
    return {
        check.format(variant): "OFF" for variant in list_omitted_cpu_variants(plan) for check in _INSTRUCTION_SET_CHECKS
    }
