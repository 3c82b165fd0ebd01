# The compile rules of a -dev preset, and the adjustments that let its Clang work together with GCC.

macro(forge_set_up_dev_build)
  if(FORGE_OPENMP)
    # Clang links its OpenMP runtime without adding its directory to the RPATH.
    get_filename_component(forge_openmp_dir "${FORGE_OPENMP}" DIRECTORY)
    add_link_options("$<HOST_LINK:LINKER:-rpath=${forge_openmp_dir}>")
  endif()
  if(FORGE_GCC_UNDER_NVCC)
    variable_watch(CUDA_NVCC_FLAGS forge_remove_clang_flags_from_nvcc)
    cmake_language(DEFER DIRECTORY "${CMAKE_SOURCE_DIR}" CALL forge_remove_clang_warnings_from_nvcc)
  endif()
  if(FORGE_DEV)
    set(CMAKE_PROJECT_fbgemm_INCLUDE "${FORGE_MODULE_DIR}/Fbgemm.cmake")
    # Without optimisation GCC cannot prove that some of PyTorch's functions never return.
    set(forge_dev_flags "-O0 -Wno-error=return-type")
    if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 18)
      # Mangle template names like GCC, which compiles the CUDA host code and most extensions.
      string(APPEND forge_dev_flags " -fclang-abi-compat=17")
    endif()
    # PyTorch adds -O2 and -O3 per target and per file, so only a flag in the compile rule comes after them.
    string(REPLACE "<FLAGS>" "<FLAGS> ${forge_dev_flags}" CMAKE_CXX_COMPILE_OBJECT "${CMAKE_CXX_COMPILE_OBJECT}")
  endif()
endmacro()

# If the C++ compiler is Clang, PyTorch assumes that nvcc's host compiler is too, and passes Clang's flags to it.
function(forge_remove_clang_flags_from_nvcc variable access value)
  if(access STREQUAL "MODIFIED_ACCESS" AND value MATCHES "-fclang-")
    list(FILTER value EXCLUDE REGEX "^-Xcompiler=-fclang-")
    set(${variable} "${value}" PARENT_SCOPE)
  endif()
endfunction()

# Remove each warning flag for nvcc's host compiler that GCC rejects. GCC is run once for each distinct flag.
function(forge_remove_clang_warnings_from_nvcc)
  set(host_flag_pattern "\\$<\\$<COMPILE_LANGUAGE:CUDA>:-Xcompiler[; ]")
  forge_collect_targets(targets "${CMAKE_SOURCE_DIR}")
  foreach(target IN LISTS targets)
    get_target_property(options ${target} COMPILE_OPTIONS)
    string(REGEX MATCHALL "-W[-a-z0-9=]+>" warnings "${options}")
    list(TRANSFORM warnings REPLACE ">" "")
    foreach(warning IN LISTS warnings)
      if(NOT DEFINED "exit_code${warning}")
        execute_process(
          COMMAND "${FORGE_GCC_UNDER_NVCC}" "${warning}" -E -x c++ /dev/null
          RESULT_VARIABLE "exit_code${warning}" OUTPUT_QUIET ERROR_QUIET)
      endif()
      if(NOT "${exit_code${warning}}" EQUAL 0)
        string(REGEX REPLACE "${host_flag_pattern}${warning}>" "" options "${options}")
        set_target_properties(${target} PROPERTIES COMPILE_OPTIONS "${options}")
      endif()
    endforeach()
  endforeach()
endfunction()
