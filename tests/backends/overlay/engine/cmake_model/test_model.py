"""The model that the overlay derives from CMake files without running CMake."""

import pytest
from support import write_file

from torchforge.backends.overlay.engine.cmake_model.custom_commands import get_overlay_arguments
from torchforge.backends.overlay.engine.cmake_model.evaluator import trace_commands
from torchforge.backends.overlay.engine.cmake_model.model import create_model
from torchforge.backends.overlay.engine.membership import TargetMembership
from torchforge.backends.overlay.engine.third_party import get_header_provider, get_third_party_includes

LIBRARIES = ("c10", "torch_cpu", "torch_cuda", "torch_python")


def evaluate_files(files, **options):
    trace = trace_commands(lambda path: files.get(path, ""), {"UNIX": "ON", **options}, files)
    return create_model(trace, LIBRARIES.__contains__)


@pytest.mark.parametrize(
    ("options", "python_macro", "source_macros"),
    [({"USE_CUDA": "ON", "USE_A": "OFF"}, "NOT_A", {"PER_SOURCE": "PER_SOURCE=2"}), ({}, "A", None)],
)
def test_macros_follow_from_options_directories_and_links(options, python_macro, source_macros):
    files = {
        "CMakeLists.txt": """option(USE_A "" ON)
cmake_dependent_option(USE_B "" ON "USE_CUDA;NOT WIN32" OFF)
add_definitions(-DALL=1) # add_definitions(-DCOMMENTED)
add_library(c10 a.cpp)
target_compile_definitions(c10 INTERFACE USES_C10)
add_subdirectory(torch)""",
        "torch/CMakeLists.txt": """if(USE_A)
  list(APPEND defs A)
elseif(USE_B)
  list(APPEND defs NOT_A)
endif()
if(USE_B AND (MSVC OR UNIX))
  set_source_files_properties(${CMAKE_CURRENT_SOURCE_DIR}/csrc/x.cpp PROPERTIES COMPILE_FLAGS "-Wall -DPER_SOURCE=2")
endif()
add_library(torch_python csrc/x.cpp)
target_link_libraries(torch_python PRIVATE c10)
add_compile_definitions(${defs})""",
    }
    definitions = evaluate_files(files, **options)["definitions"]
    assert set(definitions["torch_python"].values()) == {"ALL=1", "USES_C10", python_macro}
    assert set(definitions["c10"].values()) == {"ALL=1"}
    assert definitions.get("/torch/csrc/x.cpp") == source_macros


def test_unknown_condition_merges_lists_and_makes_other_values_unknown():
    text = """set(MODE 0)
if(SOMETHING_FOUND)
  set(MODE 1)
  list(APPEND sources found.cpp)
else()
  list(APPEND sources fallback.cpp)
endif()
function(copy_list output input)
  set(${output} ${input} PARENT_SCOPE)
endfunction()
copy_list(copied "${sources}")
add_library(c10 ${copied})
target_compile_definitions(c10 PRIVATE MODE=${MODE})
return()
target_sources(c10 PRIVATE unreachable.cpp)"""
    model = evaluate_files({"CMakeLists.txt": text})
    assert model["targets"]["c10"]["sources"] == ["found.cpp", "fallback.cpp"]
    assert model["definitions"]["c10"] == {"MODE": "MODE=${MODE}"}


@pytest.mark.parametrize(("directory", "provider"), [("ideep/mkl-dnn", "ideep"), ("oneDNN", "oneDNN")])
def test_onednn_is_located_by_the_find_module(tmp_path, directory, provider):
    files = {
        "CMakeLists.txt": """find_package(MKLDNN)
include_directories(SYSTEM ${MKLDNN_INCLUDE_DIR} third_party/cpp-httplib)
add_subdirectory(third_party/perfetto)
add_library(torch_cpu a.cpp)
target_link_libraries(torch_cpu PRIVATE $<BUILD_INTERFACE:perfetto_sdk>)""",
        "cmake/Modules/FindMKLDNN.cmake": f"""SET(ROOT "${{PROJECT_SOURCE_DIR}}/third_party/{directory}")
FIND_PATH(MKLDNN_INCLUDE_DIR dnnl.hpp dnnl.h PATHS ${{ROOT}} PATH_SUFFIXES include/oneapi/dnnl)
ADD_SUBDIRECTORY(${{ROOT}})""",
        "third_party/perfetto/CMakeLists.txt": "target_include_directories(perfetto_sdk SYSTEM PUBLIC sdk)",
    }
    model = evaluate_files(files)
    providers = [get_header_provider(model, name) for name in ("oneapi/dnnl/dnnl.hpp", "httplib.h", "vector")]
    assert providers == [f"third_party/{provider}", "third_party/cpp-httplib", ""]
    include_directory = tmp_path / "third_party" / directory / "include"
    write_file(include_directory / "oneapi/dnnl/dnnl.h", "")
    sdk = write_file(tmp_path / "third_party/perfetto/sdk/perfetto.h", "").parent
    assert get_third_party_includes(tmp_path, model, {})[:3] == [
        include_directory / "oneapi/dnnl",
        sdk,
        include_directory,
    ]


@pytest.mark.parametrize("flags", [[], ["--force_schema_registration"]])
def test_generator_arguments_come_from_custom_command(flags):
    script = "tools/setup_helpers/generate_code.py"
    text = f"""if(DEFINED ENV{{INTERN_DISABLE_AUTOGRAD}})
  set(INTERN_DISABLE_AUTOGRAD $ENV{{INTERN_DISABLE_AUTOGRAD}} CACHE STRING "" FORCE)
endif()
add_custom_command(OUTPUT a.cpp COMMAND Python::Interpreter {script} {" ".join(flags)}
  $<$<BOOL:${{INTERN_DISABLE_AUTOGRAD}}>:--disable-autograd> DEPENDS tools/autograd/derivatives.yaml)"""
    rule = evaluate_files({"CMakeLists.txt": text})["generators"]["autograd"]
    assert get_overlay_arguments("autograd", rule["commands"][0]) == [script, *flags, "--gen-dir=/@build"]
    assert rule["dependencies"] == [script, "tools/autograd/derivatives.yaml"]


def test_unlisted_source_is_assigned_by_its_nearest_neighbours():
    sources_by_library = {
        "torch_cpu": "torch/csrc/jit/a.cpp",
        "torch_python": "torch/csrc/Module.cpp",
        "torch_cuda": "torch/csrc/cuda/b.cu",
        "c10": "c10/core/c.cpp",
    }
    text = "".join(f"add_library({library} {source})\n" for library, source in sources_by_library.items())
    membership = TargetMembership(evaluate_files({"CMakeLists.txt": text})["targets"], sources_by_library.values)
    assert membership.get_neighbour_libraries("torch/csrc/jit/passes/new.cpp") == [
        "torch_cpu",
        "torch_python",
        "torch_cuda",
    ]
    assert membership.get_neighbour_libraries("torch/csrc/jit/new.cu")[0] == "torch_cuda"
