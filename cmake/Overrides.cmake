# Three CMake commands are wrapped, because the effect of some of PyTorch's calls cannot be changed afterwards.
# Every other call passes through with its arguments intact, empty ones and lists included.

# Set `forge_arguments` to the calling function's arguments, quoted for cmake_language(EVAL), and `forge_last_index` to
# the index of the last one.
macro(forge_quote_arguments argument_count)
  set(forge_arguments "")
  math(EXPR forge_last_index "${argument_count} - 1")
  foreach(forge_index RANGE ${forge_last_index})
    string(APPEND forge_arguments " \"\${ARGV${forge_index}}\"")
  endforeach()
endmacro()

# Each CPU kernel is compiled through a one-line wrapper that includes it by absolute path, which would prevent
# compiler cache hits in another checkout. Local variables have a prefix because templates can reference them.
function(configure_file)
  if(ARGV0 MATCHES "/IncludeSource\\.cpp\\.in$" AND IS_ABSOLUTE "${IMPL}" AND IS_ABSOLUTE "${ARGV1}")
    get_filename_component(forge_wrapper_dir "${ARGV1}" DIRECTORY)
    file(REAL_PATH "${CMAKE_SOURCE_DIR}" forge_real_source)
    file(REAL_PATH "${CMAKE_BINARY_DIR}" forge_real_build)
    file(RELATIVE_PATH forge_relative_build "${CMAKE_SOURCE_DIR}" "${CMAKE_BINARY_DIR}")
    # If the build directory is a symlink, a path with ".." does not lead to the checkout.
    if(forge_real_build STREQUAL "${forge_real_source}/${forge_relative_build}")
      file(RELATIVE_PATH IMPL "${forge_wrapper_dir}" "${IMPL}")
    endif()
  endif()
  forge_quote_arguments(${ARGC})
  cmake_language(EVAL CODE "_configure_file(${forge_arguments})")
  # The incremental build checks reconfigure when another program modifies one of these files.
  get_filename_component(forge_output "${ARGV1}" ABSOLUTE BASE_DIR "${CMAKE_CURRENT_BINARY_DIR}")
  if(IS_DIRECTORY "${forge_output}")
    get_filename_component(forge_name "${ARGV0}" NAME)
    string(APPEND forge_output "/${forge_name}")
  endif()
  set_property(GLOBAL APPEND_STRING PROPERTY forge_configured_files "${forge_output}\n")
endfunction()

# Python generators are run under steps.traced, and dependencies on installed copies of them are removed.
function(add_custom_command)
  forge_quote_arguments(${ARGC})
  set(keyword "")
  set(previous_argument "")
  # The rule is identified by its first output. OUTPUT need not be the first keyword.
  set(first_output "")
  if("${ARGV}" MATCHES "(^|;)OUTPUT;([^;]+)")
    set(first_output "${CMAKE_MATCH_2}")
  endif()
  foreach(index RANGE ${forge_last_index})
    set(argument "${ARGV${index}}")
    set(quoted_argument " \"\${ARGV${index}}\"")
    if(argument MATCHES "^[A-Z_]+$")
      set(keyword "${argument}")
    elseif(keyword STREQUAL "DEPENDS" AND argument MATCHES "^[^;]*/${FORGE_PACKAGE}gen/packaged/[^;]*$")
      # The install copies the generators there, and PyTorch's glob for their inputs matches the copies too.
      string(REPLACE "${quoted_argument}" "" forge_arguments "${forge_arguments}")
    elseif(first_output AND keyword STREQUAL "COMMAND" AND argument MATCHES "^-m|^[^;]*\\.py$"
           AND (previous_argument STREQUAL FORGE_PYTHON OR previous_argument MATCHES "^Python3?::Interpreter$"))
      # The trace file tells the incremental build checks which files the generator reads.
      string(MD5 trace_name "${CMAKE_CURRENT_BINARY_DIR} ${first_output} ${index}")
      set(trace_prefix [["${FORGE_RUNNER}" steps.traced "${FORGE_BUILD_DIR}/reads/@trace_name@" "${CMAKE_SOURCE_DIR}"]])
      string(REPLACE "@trace_name@" "${trace_name}" trace_prefix "${trace_prefix}")
      string(REPLACE "${quoted_argument}" " ${trace_prefix}${quoted_argument}" forge_arguments "${forge_arguments}")
    endif()
    set(previous_argument "${argument}")
  endforeach()
  cmake_language(EVAL CODE "_add_custom_command(${forge_arguments})")
endfunction()

# PyTorch writes version.py on every build, so ninja would always have work. This wrapper declares its inputs.
# It also copies compile_commands.json into the checkout on every build, where forge keeps a symlink to it.
function(add_custom_target)
  if(NOT (ARGV0 STREQUAL "gen_${FORGE_PACKAGE}_version" AND ARGV1 STREQUAL "ALL"))
    forge_quote_arguments(${ARGC})
    if(ARGV0 STREQUAL "merge_compile_commands" AND ARGV1 STREQUAL "ALL")
      string(REPLACE " \"\${ARGV1}\"" "" forge_arguments "${forge_arguments}")
    endif()
    cmake_language(EVAL CODE "_add_custom_target(${forge_arguments})")
    return()
  endif()
  set(stamp "${FORGE_BUILD_DIR}/version.stamp")
  set(command ${ARGN})
  list(SUBLIST command 2 -1 command)
  add_custom_command(
    OUTPUT "${stamp}"
    COMMAND ${command}
    COMMAND "${CMAKE_COMMAND}" -E touch "${stamp}"
    DEPENDS "${CMAKE_SOURCE_DIR}/version.txt" "${FORGE_BUILD_DIR}/revision.txt" "${FORGE_BUILD_DIR}/configure.stamp"
    VERBATIM)
  _add_custom_target("${ARGV0}" ALL DEPENDS "${stamp}")
endfunction()
