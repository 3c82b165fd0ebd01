# The wheel presets set CMAKE_PROJECT_INCLUDE to this file, so it runs directly after PyTorch's project().
# The sources to compile are known only at build time, so the only target runs a copy of forge's overlay engine.
add_custom_target(
  overlay ALL
  COMMAND "${FORGE_ENGINE_PYTHON}" -I -S "${CMAKE_CURRENT_LIST_DIR}/bare_build.py" "${CMAKE_BINARY_DIR}"
  USES_TERMINAL VERBATIM)

# Skip PyTorch's configuration. return() in a macro returns from the calling file, so the next call of any of these
# commands ends the top-level CMakeLists.txt.
foreach(forge_command set option include message string list file find_package add_subdirectory add_library)
  macro(${forge_command})
    return()
  endmacro()
endforeach()
