"""Source builds of the example with a -dev preset, which uses a real Clang if the machine has one."""

import json
import os
import re

import pytest
from shared_build import ADD_KERNEL, SharedBuild, parse_build_steps
from support import ExampleProject, run_command, write_file

from torchforge.discovery.compilers import find_compilers
from torchforge.resolve.dev_compiler import MIN_CLANG_MAJOR

pytestmark = pytest.mark.slow

# Recent versions of Clang mangle this template differently from GCC by default.
TEMPLATE_DECLARATION = """#include <type_traits>
struct Base { template <class T, std::enable_if_t<!std::is_const_v<T>, int> = 0> int size() const; };
"""
TEMPLATE_SPECIALIZATION = 'template <> [[gnu::visibility("default")]] int Base::size<float>() const { return 7; }\n'
# PyTorch adds such flags, because it assumes that nvcc's host compiler is the C++ compiler.
CLANG_NVCC_FLAGS = """
list(APPEND CUDA_NVCC_FLAGS "-Xcompiler=-fclang-abi-compat=17" "-DKEPT")
list(JOIN CUDA_NVCC_FLAGS " " joined)
string(APPEND CMAKE_CUDA_FLAGS " ${joined}")
"""
CLANG_WARNING_FLAGS = """
foreach(option -Wall -Wmove -Wunused-private-field -Wextra)
  target_compile_options(tinytorch_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler ${option}>)
endforeach()
"""
OPTIMIZATION_PROBE = "#ifdef __OPTIMIZE__\n#define OFFSET 100\n#else\n#define OFFSET 0\n#endif\n"


@pytest.fixture(scope="module")
def built_project(tmp_path_factory):
    project = SharedBuild.from_example(tmp_path_factory.mktemp("dev"))
    project.run_forge("configure", "--preset", "cpu-dev")
    project.run_forge("build")
    return project


def append_text(path, text):
    with path.open("a") as file:
        file.write(text)


def test_checkout_at_another_depth_gets_every_object_from_the_cache(built_project, tmp_path):
    project = ExampleProject.from_example(tmp_path / "another/depth")
    project.run_forge("configure", "--preset", "cpu-dev")
    output = project.run_forge("build", "--compile-only").stdout
    assert re.search(r"(\d+) objects, \1 from the cache", output), output


def test_per_file_flags_apply_until_they_are_reset(built_project):
    project = built_project
    project.replace_text(ADD_KERNEL, "static void", f"{OPTIMIZATION_PROBE}static void")
    project.replace_text(ADD_KERNEL, "+ right[i]", "+ right[i] + OFFSET")
    project.run_forge("build")
    assert project.compute_sum() == 3
    result = project.run_forge("build", "--optimize", ADD_KERNEL, "--debug-info", "aten/src/ATen/Context.cpp")
    assert sum(step.startswith("Building") for step in parse_build_steps(result)) == 2
    assert project.compute_sum() == 103
    assert "Context.cpp" in run_command("readelf", "-wi", project.root / "tinytorch/lib/libtinytorch_cpu.so").stdout
    assert project.run_forge_json("status")["optimized"] == [ADD_KERNEL]
    project.run_forge("build", "--reset-files")
    assert project.compute_sum() == 3


def test_op_flag_selects_the_operators_sources(built_project):
    assert ADD_KERNEL in built_project.run_forge("build", "--op", "add").stdout


@pytest.mark.nvcc
def test_clang_build_is_compatible_with_gcc_as_cuda_host_compiler_and_client(example, real_toolkit, tmp_path):
    compilers = find_compilers(os.environ, [])
    if not any(compiler.openmp_library and compiler.version[0] >= MIN_CLANG_MAJOR for compiler in compilers):
        pytest.skip(f"needs Clang {MIN_CLANG_MAJOR} with OpenMP")
    append_text(example.root / "cmake/Dependencies.cmake", CLANG_NVCC_FLAGS)
    append_text(example.root / "CMakeLists.txt", CLANG_WARNING_FLAGS)
    write_file(example.root / "aten/src/ATen/native/Size.cpp", TEMPLATE_DECLARATION + TEMPLATE_SPECIALIZATION)
    toolkit_root, preset_base = real_toolkit
    configuration = example.run_forge_json(
        "configure", "--preset", f"{preset_base}-sm90-dev", "--cuda", toolkit_root, "--cudnn", "off"
    )
    assert configuration["compiler"]["version"].split()[0] == "clang"
    assert configuration["cuda_host_compiler"]["version"].split()[0] == "gcc"
    example.run_forge("build")
    assert example.evaluate_expression("[_C.add([1], [2], False), tinytorch.cuda_info()['runtime'] > 0]") == [[3], True]
    compile_commands = json.loads(next(example.root.glob("build/*/compile_commands.json")).read_text())
    nvcc_command = next(entry["command"] for entry in compile_commands if entry["file"].endswith(".cu"))
    assert {"-DKEPT", "-Wall", "-Wextra"} <= set(nvcc_command.split())

    library_directory = example.root / "tinytorch/lib"
    main_function = "int main() { return Base().size<float>() - 7; }"
    client_source = write_file(tmp_path / "client.cpp", TEMPLATE_DECLARATION + main_function)
    link_flags = [f"-L{library_directory}", "-ltinytorch_cpu", f"-Wl,-rpath,{library_directory}"]
    run_command("g++", client_source, *link_flags, "-o", tmp_path / "client")
    run_command(tmp_path / "client")
