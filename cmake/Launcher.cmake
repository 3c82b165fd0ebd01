# Some submodules force plain ccache into CMAKE_<LANG>_COMPILER_LAUNCHER, for every target that is declared after them.
# Those compiles would bypass forge's launcher, and so its cache settings, precompiled headers and distributed builds.

set(FORGE_LAUNCHER_LANGUAGES C CXX CUDA)

function(forge_save_launchers)
  foreach(language IN LISTS FORGE_LAUNCHER_LANGUAGES)
    set(variable "CMAKE_${language}_COMPILER_LAUNCHER")
    set_property(GLOBAL PROPERTY "forge_launcher_${language}" "${${variable}}")
    set_property(GLOBAL PROPERTY "forge_cached_launcher_${language}" "$CACHE{${variable}}")
  endforeach()
endfunction()

function(forge_restore_launchers)
  foreach(language IN LISTS FORGE_LAUNCHER_LANGUAGES)
    # The next run of CMake starts from the cache.
    get_property(cached_launcher GLOBAL PROPERTY "forge_cached_launcher_${language}")
    set("CMAKE_${language}_COMPILER_LAUNCHER" "${cached_launcher}" CACHE STRING "" FORCE)
  endforeach()
  forge_set_target_launchers("${CMAKE_SOURCE_DIR}")
endfunction()

# Directories with EXCLUDE_FROM_ALL are included, because their targets are built when another target links them.
function(forge_set_target_launchers directory)
  get_directory_property(targets DIRECTORY "${directory}" BUILDSYSTEM_TARGETS)
  foreach(language IN LISTS FORGE_LAUNCHER_LANGUAGES)
    get_property(launcher GLOBAL PROPERTY "forge_launcher_${language}")
    set_property(TARGET ${targets} PROPERTY "${language}_COMPILER_LAUNCHER" "${launcher}")
  endforeach()
  get_directory_property(subdirectories DIRECTORY "${directory}" SUBDIRECTORIES)
  foreach(subdirectory IN LISTS subdirectories)
    forge_set_target_launchers("${subdirectory}")
  endforeach()
endfunction()
