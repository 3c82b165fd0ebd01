"""`wheel-dev` compiles with Clang over a wheel that GCC built."""

import shutil
from types import SimpleNamespace

import pytest
from mini_torch import FORMULAS, HELPERS, KERNEL, OPS, SCHEMAS, SPARSE
from support import write_file

from torchforge.backends.overlay.dev_compiler import get_reason_wheel_needs_gcc

pytestmark = pytest.mark.slow
SPARSE_BODY = "static long sparse_kernel(long) { return 67 + SAUCE; }"
PARALLEL_SUM = """#include <omp.h>
static long sparse_kernel(long thread_count) {
  omp_set_num_threads(thread_count);
  long sum = 0, a = 1, b = 10, c = 100, d = 1000, e = 10000, f = 100000;
#pragma omp parallel
  {
    SYNCHRONIZE
    sum += a + b + c + d + e + f;
  }
  return sum;
}"""


@pytest.fixture(scope="module")
def configured_dev(configured, mini_wheel, tmp_path_factory):
    root = shutil.copytree(mini_wheel.checkout, tmp_path_factory.mktemp("dev").resolve() / "my checkout")
    project = type(configured)(root, mini_wheel.python)
    result = project.run_forge("configure", "--preset", "wheel-dev", "-D", "CMAKE_SHARED_LINKER_FLAGS=-lgomp")
    if "was chosen" not in result.stdout + result.stderr:
        pytest.skip("needs Clang with its OpenMP runtime")
    return project


@pytest.fixture
def project(configured_dev):
    """The shared checkout without edits, and without the compiler selections of earlier tests."""
    configured_dev.run_git("reset", "--hard", "v2.6.0")
    (configured_dev.root / "build/wheel-dev/overlay/compiler-selection").unlink(missing_ok=True)
    return configured_dev


def get_compiler_family(project, object_name):
    content = (project.root / f"build/wheel-dev/overlay/objects/{object_name}.o").read_bytes()
    return "clang" if b"clang version" in content else "gcc"


def test_clang_objects_replace_wheel_code(project):
    project.replace_text(KERNEL, "x * factor()", "x * factor() + 1")
    project.replace_text(SCHEMAS, "meta_next: x + 1", "meta_next: x + 2")
    project.replace_text(FORMULAS, "2 * x", "5 * x")
    project.replace_text(HELPERS, "x + x", "x + x + 2")
    project.replace_text(SPARSE, SPARSE_BODY, PARALLEL_SUM.replace("SYNCHRONIZE", "#pragma omp atomic"))
    assert project.call_operators("scale", "meta_next", "twice", "sparse") == [7, 5, 8, 333333]
    mapped_libomp = "any('libomp' in line for line in open('/proc/self/maps'))"
    assert project.evaluate_with_torch(f"[torch._C.d_square(3), {mapped_libomp}]") == [15, False]
    assert get_compiler_family(project, SPARSE) == "clang"
    assert get_compiler_family(project, HELPERS) == "clang"


@pytest.mark.parametrize(
    ("code", "expected_result"),
    [
        pytest.param(PARALLEL_SUM.replace("SYNCHRONIZE", "#pragma omp critical"), 333333, id="libomp function"),
        pytest.param(
            "static long get_nine() { static volatile long nine = 9; return nine; }\n"
            "inline long nine = get_nine();\nstatic long copy = nine;\n"
            "static long sparse_kernel(long) { return copy; }",
            9,
            id="inline variable",
        ),
    ],
)
def test_gcc_compiles_object_that_might_not_bind(project, code, expected_result):
    project.replace_text(SPARSE, SPARSE_BODY, code)
    assert project.call_operators("sparse") == [expected_result]
    assert get_compiler_family(project, SPARSE) == "gcc"


def test_clang_is_kept_for_unused_inline_variable_and_template_in_string(project):
    code = (
        "static long get_nine() { static volatile long nine = 9; return nine; }\ninline long nine = get_nine();\n"
        'static long sparse_kernel(long) { return sizeof(R"(template void f<int>(int);)"); }'
    )
    project.replace_text(SPARSE, SPARSE_BODY, code)
    assert project.call_operators("sparse") == [27]
    assert get_compiler_family(project, SPARSE) == "clang"


def test_gcc_compiles_source_with_template_symbol_that_wheel_lacks(project):
    specialization = "template <class T> long get(T);\ntemplate <> long get(long) { return 4; }\n"
    project.replace_text(OPS, "static long helped", f"{specialization}static long helped")
    project.replace_text(OPS, "hidden_helper(x) + 1", "get(x)")
    project.replace_text(HELPERS, "template long twice(long);", "template long twice(long);\ntemplate int twice(int);")
    assert project.call_operators("helped") == [4]
    assert get_compiler_family(project, HELPERS) == "gcc"
    assert get_compiler_family(project, OPS) == "gcc"


def test_wheel_with_compiler_specific_pybind11_needs_gcc(tmp_path):
    wheel = SimpleNamespace(package_directory=tmp_path, version="2.6.0")
    write_file(tmp_path / "include/pybind11/pybind11.h")
    assert "pybind11" in get_reason_wheel_needs_gcc(wheel)
    write_file(tmp_path / "include/pybind11/conduit/pybind11_platform_abi_id.h")
    assert get_reason_wheel_needs_gcc(wheel) == ""
