# The entry point. The presets name this file in CMAKE_PROJECT_INCLUDE, so it runs right after the first project().
# forge copies these modules into the checkout's .forge directory, so that the presets work without forge.
include_guard(GLOBAL)
cmake_policy(PUSH)
# This is not the minimum CMake version. The wrappers in Overrides.cmake run the checkout's commands under these
# policies, and newer ones, such as CMP0175, reject arguments that PyTorch passes.
cmake_policy(VERSION 3.21)

set(FORGE_MODULE_DIR "${CMAKE_CURRENT_LIST_DIR}")
set(FORGE_BUILD_DIR "${CMAKE_BINARY_DIR}/forge")
set(FORGE_PACKAGE_DIR "${CMAKE_SOURCE_DIR}/${FORGE_PACKAGE}")
set(FORGE_RUNNER "${CMAKE_SOURCE_DIR}/.forge/python/torchforge/runtime/run.py")
set(FORGE_RUN "${FORGE_PYTHON}" -E -S "${FORGE_RUNNER}")

include("${FORGE_MODULE_DIR}/Overrides.cmake")
include("${FORGE_MODULE_DIR}/Verify.cmake")
include("${FORGE_MODULE_DIR}/Environment.cmake")
include("${FORGE_MODULE_DIR}/Incremental.cmake")
include("${FORGE_MODULE_DIR}/Launcher.cmake")
include("${FORGE_MODULE_DIR}/Package.cmake")
include("${FORGE_MODULE_DIR}/Publish.cmake")
include("${FORGE_MODULE_DIR}/Linking.cmake")
include("${FORGE_MODULE_DIR}/Tuning.cmake")
include("${FORGE_MODULE_DIR}/DirectoryFlags.cmake")
include("${FORGE_MODULE_DIR}/Sanitizers.cmake")
include("${FORGE_MODULE_DIR}/Nccl.cmake")
include("${FORGE_MODULE_DIR}/Cuda.cmake")
include("${FORGE_MODULE_DIR}/Dev.cmake")

# FindCUDA discards the preset's library paths whenever the toolkit root differs from this cached copy.
if(CUDA_TOOLKIT_ROOT_DIR)
  set(CUDA_TOOLKIT_ROOT_DIR_INTERNAL "${CUDA_TOOLKIT_ROOT_DIR}" CACHE INTERNAL "")
endif()

forge_unset_shell_settings()
forge_export_tree_environment()
forge_set_up_incremental_checks()
forge_save_launchers()
forge_save_requested_values()
forge_clone_nccl()
forge_add_missing_toolkit_libraries()
forge_set_up_linking()
forge_set_up_dev_build()

# Runs after the checkout's top-level CMakeLists.txt, when all its targets exist.
function(forge_finish_configure)
  forge_verify_requested_values()
  forge_add_package_rules()
  forge_restore_launchers()
  forge_define_job_pools()
  forge_collect_targets(targets "${CMAKE_SOURCE_DIR}")
  forge_add_per_file_options("${targets}")
  forge_add_directory_flags("${targets}")
  forge_add_sanitizer_flags("${targets}")
  forge_relink_only_on_export_changes("${targets}")
  forge_add_publish_step("${targets}")
  forge_finish_incremental_checks()
endfunction()

# This runs late because the checkout may overwrite JOB_POOLS, and CMAKE_JOB_POOLS applies only while that is unset.
function(forge_define_job_pools)
  get_property(pools GLOBAL PROPERTY JOB_POOLS)
  if(NOT pools)
    set(pools ${CMAKE_JOB_POOLS})
  endif()
  set_property(GLOBAL PROPERTY JOB_POOLS ${pools} "forge_link=${FORGE_LINK_JOBS}" "forge_heavy=${FORGE_HEAVY_JOBS}")
endfunction()

# Set `output_variable` to the targets of `directory` and of its subdirectories that do not have EXCLUDE_FROM_ALL.
function(forge_collect_targets output_variable directory)
  forge_collect_directory_property(targets "${directory}" BUILDSYSTEM_TARGETS)
  set("${output_variable}" "${targets}" PARENT_SCOPE)
endfunction()

# Set `output_variable` to the values of `property` in `directory` and in its subdirectories without EXCLUDE_FROM_ALL.
function(forge_collect_directory_property output_variable directory property)
  get_directory_property(values DIRECTORY "${directory}" ${property})
  get_directory_property(subdirectories DIRECTORY "${directory}" SUBDIRECTORIES)
  foreach(subdirectory IN LISTS subdirectories)
    get_directory_property(is_excluded DIRECTORY "${subdirectory}" EXCLUDE_FROM_ALL)
    if(NOT is_excluded)
      forge_collect_directory_property(subdirectory_values "${subdirectory}" ${property})
      list(APPEND values ${subdirectory_values})
    endif()
  endforeach()
  set("${output_variable}" "${values}" PARENT_SCOPE)
endfunction()

cmake_language(DEFER DIRECTORY "${CMAKE_SOURCE_DIR}" CALL forge_finish_configure)

cmake_policy(POP)
