# Creates the files that a CUDA toolkit lacks for linking. pip's toolkit has only versioned library names, has them in
# `lib` while its nvcc searches `lib64`, and has no driver stub. Only the linker uses the symlinks and the stub that are
# created here: a program loads the real library by its SONAME.

function(forge_add_missing_toolkit_libraries)
  # FindCUDA compares this with a variable that it sets only later, so from the second run on it would discard the
  # preset's library paths and search again.
  unset(CUDA_TOOLKIT_TARGET_DIR_INTERNAL CACHE)
  set(link_directory "${FORGE_BUILD_DIR}/cuda")
  if(FORGE_CUDA_LIBRARY_DIR)
    file(MAKE_DIRECTORY "${link_directory}")
    file(GLOB libraries "${FORGE_CUDA_LIBRARY_DIR}/lib*.so.*")
    foreach(library IN LISTS libraries)
      get_filename_component(name "${library}" NAME)
      string(REGEX REPLACE "\\.so\\..*" ".so" name "${name}")
      file(CREATE_LINK "${library}" "${link_directory}/${name}" SYMBOLIC)
    endforeach()
    # nvcc adds this variable to its link flags, from which CMake derives the implicit link directories.
    set(ENV{LIBRARIES} "\"-L${FORGE_CUDA_LIBRARY_DIR}\" \"-L${link_directory}\"")
  endif()
  if(FORGE_CUDA_DRIVER_HEADER)
    forge_build_driver_stub("${link_directory}/libcuda.so")
    set(CUDA_cuda_driver_LIBRARY "${link_directory}/libcuda.so" CACHE FILEPATH "" FORCE)
    set(CUDA_CUDA_LIBRARY "${link_directory}/libcuda.so" CACHE FILEPATH "" FORCE)
  endif()
endfunction()

function(forge_build_driver_stub stub)
  file(READ "${FORGE_CUDA_DRIVER_HEADER}" header)
  string(REGEX MATCHALL "[ (]cu[A-Z][A-Za-z0-9_]+" function_names "${header}")
  list(TRANSFORM function_names REPLACE "[ (]" "")
  list(REMOVE_DUPLICATES function_names)
  # 34 is CUDA_ERROR_STUB_LIBRARY, which NVIDIA's stub returns.
  set(source "")
  foreach(name IN LISTS function_names)
    string(APPEND source "int ${name}(void) { return 34; }\n")
  endforeach()
  file(CONFIGURE OUTPUT "${stub}.c" CONTENT "${source}" @ONLY)
  # A new mtime would relink every target that links the stub.
  if(NOT EXISTS "${stub}" OR NOT "${stub}" IS_NEWER_THAN "${stub}.c")
    execute_process(
      COMMAND "${CMAKE_C_COMPILER}" -shared -fPIC -Wl,-soname,libcuda.so.1 "${stub}.c" -o "${stub}.partial"
      COMMAND_ERROR_IS_FATAL ANY)
    file(RENAME "${stub}.partial" "${stub}")
  endif()
endfunction()
