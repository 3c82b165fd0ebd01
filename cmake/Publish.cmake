# Adds the publish step to `all`. It installs into the package directory, and runs only when one of its inputs changed.

function(forge_add_publish_step targets)
  add_custom_target(forge_compile)
  set(artifacts "")
  set(artifact_lines "")
  foreach(target IN LISTS targets)
    get_target_property(type ${target} TYPE)
    get_target_property(is_excluded ${target} EXCLUDE_FROM_ALL)
    if(is_excluded OR type STREQUAL "INTERFACE_LIBRARY")
      continue()
    endif()
    add_dependencies(forge_compile ${target})
    if(type MATCHES "^(SHARED_LIBRARY|MODULE_LIBRARY|STATIC_LIBRARY|EXECUTABLE)$")
      forge_add_toolkit_to_rpath(${target})
      forge_select_publish_method(method ${target})
      list(APPEND artifacts "$<TARGET_FILE:${target}>")
      string(APPEND artifact_lines "${method} $<TARGET_FILE:${target}>\n")
    endif()
  endforeach()
  file(GENERATE OUTPUT "${FORGE_BUILD_DIR}/artifacts.txt" CONTENT "${artifact_lines}")
  # An install skips the directories with EXCLUDE_FROM_ALL, and the File API does not report that property.
  forge_collect_directory_property(install_directories "${CMAKE_SOURCE_DIR}" BINARY_DIR)
  list(JOIN install_directories "\n" install_directories)
  file(WRITE "${FORGE_BUILD_DIR}/install-directories.txt" "${install_directories}\n")
  add_custom_command(
    OUTPUT "${FORGE_BUILD_DIR}/publish.stamp"
    COMMAND ${FORGE_RUN} steps.publish
      "${CMAKE_SOURCE_DIR}" "${FORGE_PACKAGE}" "${FORGE_BUILD_DIR}" "${CMAKE_COMMAND}"
    DEPENDS ${artifacts} "${FORGE_BUILD_DIR}/configure.stamp"
    DEPFILE "${FORGE_BUILD_DIR}/publish.d"
    COMMENT "Installing into ${FORGE_PACKAGE}/"
    VERBATIM)
  add_custom_target(forge_publish ALL DEPENDS "${FORGE_BUILD_DIR}/publish.stamp")
  add_dependencies(forge_publish forge_compile)
endfunction()

# CMake omits nvcc's implicit library directory from an RPATH, although the loader does not search it.
function(forge_add_toolkit_to_rpath target)
  get_target_property(sources ${target} SOURCES)
  get_target_property(uses_link_path ${target} INSTALL_RPATH_USE_LINK_PATH)
  get_filename_component(toolkit_dir "${CUDA_CUDART}" DIRECTORY)
  if(uses_link_path AND toolkit_dir AND sources MATCHES "\\.cu(;|$)"
     AND NOT toolkit_dir IN_LIST CMAKE_C_IMPLICIT_LINK_DIRECTORIES)
    set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH "${toolkit_dir}")
  endif()
endfunction()

# Set `output_variable` to `link` if `target` can be published as a hard link, which is fast and atomic, or to `copy`.
# That requires linking it with its install RPATH. A library that finds its dependencies through $ORIGIN works with that
# RPATH in the build directory too.
function(forge_select_publish_method output_variable target)
  get_target_property(type ${target} TYPE)
  get_target_property(rpath ${target} INSTALL_RPATH)
  get_target_property(output_directory ${target} LIBRARY_OUTPUT_DIRECTORY)
  if(type STREQUAL "SHARED_LIBRARY" AND "$ORIGIN" IN_LIST rpath
     AND output_directory STREQUAL CMAKE_LIBRARY_OUTPUT_DIRECTORY)
    set_target_properties(${target} PROPERTIES BUILD_WITH_INSTALL_RPATH ON)
  endif()
  get_target_property(has_install_rpath ${target} BUILD_WITH_INSTALL_RPATH)
  if(has_install_rpath AND type MATCHES "^(SHARED|MODULE)_LIBRARY$")
    set("${output_variable}" link PARENT_SCOPE)
  else()
    set("${output_variable}" copy PARENT_SCOPE)
  endif()
endfunction()
