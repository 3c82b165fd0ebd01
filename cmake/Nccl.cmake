# Clones the bundled NCCL for the versions of PyTorch, from 2.7 on, in which setup.py and not CMake does that.

function(forge_clone_nccl)
  set(nccl_directory "${CMAKE_SOURCE_DIR}/third_party/nccl")
  if(NOT FORGE_NCCL_TAG OR EXISTS "${nccl_directory}/Makefile")
    return()
  endif()
  # The clone is renamed when it is complete, so that an interrupted one is never used.
  set(temporary_directory "${CMAKE_SOURCE_DIR}/.forge/nccl-partial")
  file(REMOVE_RECURSE "${temporary_directory}")
  execute_process(
    COMMAND git clone --quiet --depth 1 --branch "${FORGE_NCCL_TAG}" https://github.com/NVIDIA/nccl.git
      "${temporary_directory}"
    RESULT_VARIABLE exit_code)
  if(exit_code)
    message(FATAL_ERROR "Could not clone NCCL ${FORGE_NCCL_TAG}. Select an installed NCCL, or set USE_NCCL=0.")
  endif()
  file(MAKE_DIRECTORY "${CMAKE_SOURCE_DIR}/third_party")
  file(RENAME "${temporary_directory}" "${nccl_directory}")
endfunction()
