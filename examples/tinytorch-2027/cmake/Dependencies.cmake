set(USE_CUDNN OFF CACHE BOOL "" FORCE)
if(USE_CUDA)
  message(FATAL_ERROR "This variant of the example builds only for the CPU.")
endif()

if(SKBUILD)
  file(WRITE "${CMAKE_BINARY_DIR}/top_level.txt" "${SKBUILD_PROJECT_NAME}\n")
  install(FILES "${CMAKE_BINARY_DIR}/top_level.txt" DESTINATION "${SKBUILD_METADATA_DIR}")
  install(FILES version.txt DESTINATION "${SKBUILD_METADATA_DIR}/licenses/fetched")
endif()

# No cache variable has any effect on these.
set(report "blis=$ENV{BLIS_HOME}")
if("$ENV{USE_CPU_VECTORIZATION}" STREQUAL "0")
  list(APPEND report scalar)
endif()
if(DEFINED ENV{BUILD_IGNORE_SVE_UNAVAILABLE})
  list(APPEND report ignore-sve)
endif()
set(passthrough TINY_PROTOC)
foreach(name IN LISTS passthrough)
  list(APPEND report "${name}=$ENV{${name}}")
endforeach()
file(WRITE "${CMAKE_BINARY_DIR}/environment.txt" "${report}")

# Some of PyTorch's submodules overwrite the launcher like this.
set(CMAKE_CXX_COMPILER_LAUNCHER env CACHE STRING "" FORCE)

# With this policy and C++20, CMake scans every source for modules unless it is told not to.
cmake_policy(SET CMP0155 NEW)
file(GENERATE OUTPUT "${CMAKE_BINARY_DIR}/placeholder.cc" CONTENT "")
add_library(placeholder STATIC "${CMAKE_BINARY_DIR}/placeholder.cc")
set_source_files_properties("${CMAKE_BINARY_DIR}/placeholder.cc" PROPERTIES GENERATED ON)
target_compile_features(placeholder PRIVATE cxx_std_20)

# A search for a header that the build also installs.
find_path(TINY_SEARCHED_INCLUDE_DIR ATen/Context.h)

# PyTorch tests the C and the C++ compiler for vector instructions, unless the cache already has the result.
foreach(name IN ITEMS C_AVX2_FOUND CXX_AVX2_FOUND C_AVX512_FOUND CXX_AVX512_FOUND)
  set(${name} ON CACHE BOOL "Whether the compiler supports these instructions")
endforeach()
add_subdirectory(third_party/fbgemm)

option(USE_MKLDNN "Use oneDNN" ON)
if(MKLDNN_INCLUDE_DIR MATCHES "/third_party/ideep/")
  unset(MKLDNN_INCLUDE_DIR CACHE)
endif()

option(USE_NCCL "Use NCCL" ON)
option(USE_NCCL_EP "Build NCCL EP" ON)
if(USE_CUDA AND USE_NCCL AND USE_NCCL_EP)
  if(NCCL_VERSION VERSION_LESS "2.30.4")
    message(STATUS "This NCCL is too old for NCCL EP.")
    set(USE_NCCL_EP OFF)
  else()
    include(cmake/External/nccl_ep.cmake)
  endif()
endif()
