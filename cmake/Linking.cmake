# After a one-file edit, linking takes longer than compiling. This module makes links faster and less frequent.

macro(forge_set_up_linking)
  if(FORGE_LINKER_FLAGS)
    add_link_options("$<HOST_LINK:${FORGE_LINKER_FLAGS}>")
  endif()
  # PyTorch runs `ldd -u -r` on each library after linking it, only to print warnings. This runs `true` instead.
  set(CMAKE_LINK_WHAT_YOU_USE_CHECK true)
  if(NOT CMAKE_JOB_POOL_LINK)
    set(CMAKE_JOB_POOL_LINK forge_link)
  endif()
endmacro()

# Make each target depend on a digest of the exports of the shared libraries that it links, instead of on the libraries.
function(forge_relink_only_on_export_changes targets)
  set(digest_files "")
  foreach(target IN LISTS targets)
    get_target_property(type ${target} TYPE)
    if(NOT type MATCHES "^(SHARED_LIBRARY|MODULE_LIBRARY|EXECUTABLE)$")
      continue()
    endif()
    set_target_properties(${target} PROPERTIES LINK_DEPENDS_NO_SHARED ON)
    forge_collect_shared_dependencies(libraries ${target})
    foreach(library IN LISTS libraries)
      set(digest_file "${FORGE_BUILD_DIR}/exports/${library}.txt")
      set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS "${digest_file}")
      if(NOT digest_file IN_LIST digest_files)
        list(APPEND digest_files "${digest_file}")
        add_custom_command(
          OUTPUT "${digest_file}"
          COMMAND ${FORGE_RUN} steps.exports "$<TARGET_FILE:${library}>" "${digest_file}"
          DEPENDS ${library}
          COMMENT "Listing the exports of ${library}"
          VERBATIM)
        # Without its own target, each digest would wait for every library, including those that depend on it.
        add_custom_target("forge_exports_${library}" DEPENDS "${digest_file}")
      endif()
    endforeach()
  endforeach()
  file(MAKE_DIRECTORY "${FORGE_BUILD_DIR}/exports")
endfunction()

# Set `output_variable` to the non-imported shared libraries that `target` links, directly or transitively.
function(forge_collect_shared_dependencies output_variable target)
  set(libraries "")
  set(visited ${target})
  get_target_property(pending ${target} LINK_LIBRARIES)
  while(NOT pending STREQUAL "")
    # Extract the target names from generator expressions such as $<LINK_ONLY:...>, and from linker flags.
    string(REGEX MATCHALL "[A-Za-z0-9_.+/-]+(::[A-Za-z0-9_.+-]+)*" names "${pending}")
    set(pending "")
    foreach(name IN LISTS names)
      if(NOT TARGET "${name}" OR name IN_LIST visited)
        continue()
      endif()
      list(APPEND visited "${name}")
      foreach(property IN ITEMS TYPE IMPORTED ALIASED_TARGET INTERFACE_LINK_LIBRARIES)
        get_target_property("dependency_${property}" "${name}" ${property})
      endforeach()
      if(dependency_ALIASED_TARGET)
        list(APPEND pending "${dependency_ALIASED_TARGET}")
      elseif(dependency_TYPE STREQUAL "SHARED_LIBRARY" AND NOT dependency_IMPORTED)
        list(APPEND libraries "${name}")
      endif()
      list(APPEND pending "${dependency_INTERFACE_LINK_LIBRARIES}")
    endforeach()
  endwhile()
  set("${output_variable}" "${libraries}" PARENT_SCOPE)
endfunction()
