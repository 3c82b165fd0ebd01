# Makes the configure depend on the preset only, and not on the environment of the shell that runs CMake.

# Recent versions of PyTorch copy these environment variables into the cache, overwriting the preset's values.
function(forge_unset_shell_settings)
  execute_process(COMMAND "${CMAKE_COMMAND}" -E environment OUTPUT_VARIABLE environment)
  string(REGEX MATCHALL "\n((USE|BUILD|CMAKE)_[A-Za-z0-9_]+|[A-Za-z0-9_]+EXITCODE[A-Z_]*)=" names "\n${environment}")
  list(TRANSFORM names REPLACE "[\n=]" "")
  list(REMOVE_ITEM names CMAKE_POLICY_VERSION_MINIMUM)
  foreach(name IN LISTS names FORGE_SHELL_SETTINGS)
    unset(ENV{${name}})
  endforeach()
  # A preset cannot unset an environment variable, so it makes these empty.
  string(REPLACE " " ";" emptied_names "$ENV{FORGE_UNSET}")
  foreach(name IN LISTS emptied_names)
    if("$ENV{${name}}" STREQUAL "")
      unset(ENV{${name}})
    endif()
  endforeach()
endfunction()

# The checkout reads these variables only from the environment. Each gets the preset's value, or is unset.
function(forge_export_tree_environment)
  foreach(name IN LISTS FORGE_TREE_ENVIRONMENT)
    if(DEFINED CACHE{FORGE_ENV_${name}})
      set(ENV{${name}} "$CACHE{FORGE_ENV_${name}}")
    else()
      unset(ENV{${name}})
    endif()
  endforeach()
endfunction()
