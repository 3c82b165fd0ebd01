"""CMake files for the small checkout, with the constructs that PyTorch 2.16 uses for its targets and generators."""

_TOP_LEVEL_CMAKE = """cmake_minimum_required(VERSION 3.18)
project(Torch CXX C)
set(known USE_CUDA)
set(CMAKE_CXX_STANDARD 20 CACHE STRING "")
if(USE_KINETO AND NOT MSVC)
  add_compile_definitions(SAUCE=3)
endif()
if(USE_ROCM)
  add_compile_options(-march=other)
endif()
include_directories(BEFORE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/aten/src)
include(cmake/utils.cmake)
include(cmake/Codegen.cmake)
add_library(c10 c10/core/Registry.cpp)
torch_compile_options(c10)
add_subdirectory(caffe2)
message(FATAL_ERROR "The overlay must not run CMake on this file.")
"""
_UTILS_CMAKE = """function(torch_compile_options libname)
  target_compile_options(${libname} PRIVATE $<$<COMPILE_LANGUAGE:CXX>: -fvisibility=hidden>)
endfunction()
function(append_filelist name outputvar)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "exec(open('${CMAKE_SOURCE_DIR}/build_variables.bzl').read());print(';'.join(['../' + x for x in ${name}]))"
    OUTPUT_VARIABLE _tempvar)
  string(REPLACE "\\n" "" _tempvar "${_tempvar}")
  set(${outputvar} ${${outputvar}} ${_tempvar} PARENT_SCOPE)
endfunction()
"""
_CODEGEN_CMAKE = """set(GEN_COMMAND "${Python_EXECUTABLE}" -m torchgen.gen
  --source-path ${CMAKE_CURRENT_LIST_DIR}/../aten/src/ATen --install_dir ${CMAKE_BINARY_DIR}/aten/src/ATen)
file(GLOB_RECURSE all_python "${CMAKE_CURRENT_LIST_DIR}/../torchgen/*.py")
file(GLOB_RECURSE sources_templates "${CMAKE_CURRENT_LIST_DIR}/../aten/src/ATen/templates/*\\.cpp")
file(GLOB native_aot_manifests CONFIGURE_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/../torch/_native/ops/*/aot.py")
foreach(gen_type "headers" "sources")
  set("GEN_COMMAND_${gen_type}" ${GEN_COMMAND} --generate ${gen_type} --output-dependencies ${gen_type}.cmake)
  add_custom_command(OUTPUT ${gen_type}.cmake COMMAND ${GEN_COMMAND_${gen_type}}
    DEPENDS ${all_python} ${${gen_type}_templates} ${native_aot_manifests}
      ${CMAKE_CURRENT_LIST_DIR}/../aten/src/ATen/native/native_functions.yaml)
endforeach()
"""
_CAFFE2_CMAKE = """set(TORCH_ROOT "${CMAKE_CURRENT_SOURCE_DIR}/..")
option(USE_PER_OPERATOR_HEADERS "" ON)
set(GEN_PER_OPERATOR_FLAG)
if(USE_PER_OPERATOR_HEADERS)
  list(APPEND GEN_PER_OPERATOR_FLAG "--per_operator_headers")
endif()
add_custom_command(OUTPUT ${TORCH_ROOT}/torch/csrc/autograd/generated/python_methods.cpp
  COMMAND Python::Interpreter tools/setup_helpers/generate_code.py ${GEN_PER_OPERATOR_FLAG}
    $<$<BOOL:${SELECTED_OP_LIST}>:--selected-op-list-path="${SELECTED_OP_LIST}">
  DEPENDS ${TORCH_ROOT}/tools/autograd/derivatives.yaml)

set(NATIVE ${TORCH_ROOT}/aten/src/ATen/native)
file(GLOB cpu_sources ${NATIVE}/sparse/*.cpp ${TORCH_ROOT}/aten/src/ATen/core/*.cpp)
append_filelist("sources" cpu_sources)
add_library(torch_cpu ${cpu_sources} ${NATIVE}/Helpers.cpp ${NATIVE}/Counter.cpp ../torch/csrc/profiler/shim.cpp)
torch_compile_options(torch_cpu)
if(NOT TARGET kineto)
  add_subdirectory(${TORCH_ROOT}/torch/csrc/profiler/kineto/libkineto)
endif()
target_link_libraries(torch_cpu PRIVATE kineto)
if(CUPTI_STUBS_GENERATED)
  target_include_directories(torch_cpu PRIVATE ${TORCH_ROOT}/third_party/perfetto/sdk)
endif()

add_library(torch_python SHARED ../torch/csrc/Module.cpp ../torch/csrc/frame.c
  ../torch/csrc/autograd/generated/python_methods.cpp)
Python_add_library(_nccl_ep MODULE WITH_SOABI ../torch/csrc/distributed/extension_pybind.cpp)
target_compile_definitions(_nccl_ep PRIVATE USE_NCCL_EP)
"""
_KINETO_CMAKE = """project(kineto)
set(KINETO_DEFINITIONS "KINETO_NAMESPACE=libkineto")
add_library(kineto_base OBJECT src/Config.cpp)
target_compile_definitions(kineto_base PRIVATE ${KINETO_DEFINITIONS} BUFFER_SIZE=3)
add_library(kineto $<TARGET_OBJECTS:kineto_base>)
target_compile_definitions(kineto PUBLIC "${KINETO_DEFINITIONS}")
target_include_directories(kineto PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
"""
SOURCES = {
    "CMakeLists.txt": _TOP_LEVEL_CMAKE,
    "cmake/utils.cmake": _UTILS_CMAKE,
    "cmake/Codegen.cmake": _CODEGEN_CMAKE,
    "caffe2/CMakeLists.txt": _CAFFE2_CMAKE,
    "torch/csrc/profiler/kineto/libkineto/CMakeLists.txt": _KINETO_CMAKE,
}
