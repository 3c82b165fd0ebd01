# Makes every build run the incremental build checks (torchforge/runtime/incremental), and writes the data they need.

macro(forge_set_up_incremental_checks)
  # runtime/file_api.py reads the reply.
  if(COMMAND cmake_file_api)
    cmake_file_api(QUERY API_VERSION 1 CODEMODEL 2.3 CMAKEFILES 1.0)
  else()
    # CMake before 3.27 reads its queries only when it starts. The first build finds no reply and runs it again.
    foreach(query IN ITEMS codemodel-v2 cmakeFiles-v1)
      file(WRITE "${CMAKE_BINARY_DIR}/.cmake/api/v1/query/client-torchforge/${query}" "")
    endforeach()
  endif()
  if(NOT DEFINED CACHE{FORGE_CONFIGURED})
    # The cache is new, so it does not depend on the inputs that an earlier run recorded.
    set(FORGE_CONFIGURED ON CACHE INTERNAL "")
    file(REMOVE "${FORGE_BUILD_DIR}/graph.record")
    file(WRITE "${FORGE_BUILD_DIR}/fresh.stamp" "")
  endif()
  file(WRITE "${FORGE_BUILD_DIR}/configure.stamp" "")
  file(WRITE "${FORGE_BUILD_DIR}/checked.stamp" "")
  # A configure writes Config.h into the source tree, which all presets share.
  file(WRITE "${CMAKE_SOURCE_DIR}/.forge/active" "${CMAKE_BINARY_DIR}")
  # Unless this file exists, CMake repeats each CONFIGURE_DEPENDS glob in every build. The checks repeat them only when
  # a directory has changed, and ignore the files that the build itself has installed.
  file(WRITE "${CMAKE_BINARY_DIR}/CMakeFiles/VerifyGlobs.cmake_force" "")
  forge_write_ninja_wrapper()
  forge_record_sources_and_tools()
endmacro()

# `cmake --build` runs CMAKE_MAKE_PROGRAM. The wrapper passes try_compile() builds and queries directly to ninja.
function(forge_write_ninja_wrapper)
  set(check_command ${FORGE_RUN} incremental.standalone "${CMAKE_BINARY_DIR}")
  set(ninja "${CMAKE_SOURCE_DIR}/.forge/bin/ninja")
  # Escape both for use between single quotes in the script.
  foreach(variable IN ITEMS check_command ninja)
    list(TRANSFORM ${variable} REPLACE "'" "'\\\\''")
    list(JOIN ${variable} "' '" ${variable})
  endforeach()
  file(WRITE "${FORGE_BUILD_DIR}/ninja" "#!/bin/sh
case \" $* \" in *' -t'* | *' -C'* | *' -f'* | *' --version '* | *' -h '* | *' --help '*) exec '${ninja}' \"$@\" ;; esac
[ -f forge/ninja ] && ! [ \"$FORGE_GUARDED\" -ef . ] || exec '${ninja}' \"$@\"
exec '${check_command}' '${ninja}' \"$@\"
")
  file(CHMOD "${FORGE_BUILD_DIR}/ninja"
    PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
  set(CMAKE_MAKE_PROGRAM "${FORGE_BUILD_DIR}/ninja" CACHE FILEPATH "forge's wrapper around ninja" FORCE)
endfunction()

# If a compiler was replaced since forge wrote the preset, this also changes the compiler cache key in the launchers.
function(forge_record_sources_and_tools)
  execute_process(
    COMMAND ${FORGE_RUN} incremental.configure_start "${CMAKE_SOURCE_DIR}" "${FORGE_PACKAGE}" "${CMAKE_BINARY_DIR}"
      "${CMAKE_CXX_COMPILER_LAUNCHER}" "${CMAKE_SHARED_LINKER_FLAGS};${FORGE_LINKER_FLAGS}"
      "C=${CMAKE_C_COMPILER}" "CXX=${CMAKE_CXX_COMPILER}" "CUDA=${CMAKE_CUDA_COMPILER}"
      "CUDA=${CMAKE_CUDA_HOST_COMPILER}" "STATIC_LIBRARY=${CMAKE_AR}" "STATIC_LIBRARY=${CMAKE_RANLIB}"
    OUTPUT_VARIABLE key_suffix
    COMMAND_ERROR_IS_FATAL ANY)
  if(NOT key_suffix STREQUAL "")
    foreach(launcher IN ITEMS CMAKE_C_COMPILER_LAUNCHER CMAKE_CXX_COMPILER_LAUNCHER CMAKE_CUDA_COMPILER_LAUNCHER)
      list(TRANSFORM ${launcher} REPLACE "^(CCACHE_NAMESPACE|FORGE_COMPILERS)=(.*)" "\\1=\\2-${key_suffix}")
      set(${launcher} "${${launcher}}" PARENT_SCOPE)
    endforeach()
  endif()
endfunction()

function(forge_finish_incremental_checks)
  get_property(configured_files GLOBAL PROPERTY forge_configured_files)
  file(WRITE "${FORGE_BUILD_DIR}/configured.txt" "${configured_files}")
  set(include_dirs ${CMAKE_C_IMPLICIT_INCLUDE_DIRECTORIES} ${CMAKE_CXX_IMPLICIT_INCLUDE_DIRECTORIES})
  list(JOIN include_dirs "\n" include_dirs)
  file(WRITE "${FORGE_BUILD_DIR}/include-dirs.txt" "${include_dirs}\n")

  # This step runs the checks for a ninja that was started directly. It is an input of build.ninja, which ninja updates
  # before anything else, and it depends on a file that never exists, so it is the first step of every build.
  add_custom_command(OUTPUT "${FORGE_BUILD_DIR}/always" COMMENT "Never created" VERBATIM)
  set_source_files_properties("${FORGE_BUILD_DIR}/always" PROPERTIES SYMBOLIC ON)
  add_custom_command(
    OUTPUT "${FORGE_BUILD_DIR}/checked.stamp"
    COMMAND sh -c "test \"$FORGE_GUARDED\" -ef . || exec \"$@\"" sh
      ${FORGE_RUN} incremental.standalone "${CMAKE_BINARY_DIR}"
    DEPENDS "${FORGE_BUILD_DIR}/always"
    COMMENT "Looking for changes"
    VERBATIM)
  add_custom_target(forge_check DEPENDS "${FORGE_BUILD_DIR}/checked.stamp")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${FORGE_BUILD_DIR}/checked.stamp")
endfunction()
