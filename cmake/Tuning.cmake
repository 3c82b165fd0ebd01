# Flags for single files. Each list holds paths relative to the checkout.
#   FORGE_OPTIMIZE     optimised as in a release build, regardless of the preset
#   FORGE_DEBUG_INFO   compiled with debug information
#   FORGE_DEVICE_DEBUG CUDA files compiled with debug information for their device code
#   FORGE_NARROW       entries of PATH=Type,Type: kernels compiled for only those scalar types

function(forge_add_per_file_options targets)
  foreach(target IN LISTS targets)
    get_target_property(type ${target} TYPE)
    if(type MATCHES "^(UTILITY|INTERFACE_LIBRARY)$")
      continue()
    endif()
    get_target_property(sources ${target} SOURCES)
    forge_assign_heavy_job_pool(${target} "${sources}")
    foreach(path IN LISTS FORGE_OPTIMIZE)
      forge_add_source_options(${target} "${sources}" "${path}" -DFORGE_OPTIMIZE)
    endforeach()
    foreach(path IN LISTS FORGE_DEBUG_INFO)
      forge_add_source_options(${target} "${sources}" "${path}" -g "$<$<COMPILE_LANGUAGE:CUDA>:-lineinfo>")
    endforeach()
    foreach(path IN LISTS FORGE_DEVICE_DEBUG)
      forge_add_source_options(${target} "${sources}" "${path}" -G)
    endforeach()
    foreach(entry IN LISTS FORGE_NARROW)
      string(REGEX MATCH "^(.+)=([A-Za-z0-9_,]+)$" matched "${entry}")
      set(path "${CMAKE_MATCH_1}")
      forge_write_narrowing_header(header "${CMAKE_MATCH_2}")
      forge_add_source_options(${target} "${sources}" "${path}" -include "${header}")
    endforeach()
  endforeach()
endfunction()

# Limit the parallelism of the kernels that need much memory. One attention kernel takes about 5 GB to compile.
function(forge_assign_heavy_job_pool target sources)
  list(FILTER sources INCLUDE REGEX "(flash.attn|flash.attention|mem_eff_attention|cutlass_extensions)/.*\\.cu$|(Scaled|Group)MM\\.cu$")
  if(sources AND CMAKE_VERSION VERSION_GREATER_EQUAL 4.2)
    set_property(SOURCE ${sources} TARGET_DIRECTORY ${target} PROPERTY JOB_POOL_COMPILE forge_heavy)
  elseif(sources)
    set_property(TARGET ${target} PROPERTY JOB_POOL_COMPILE forge_heavy)
  endif()
endfunction()

# Add the remaining arguments to the options of those `sources` that compile `path`, directly or through the
# one-line wrapper of a CPU kernel variant.
function(forge_add_source_options target sources path)
  get_filename_component(name "${path}" NAME)
  string(REGEX REPLACE "[^A-Za-z0-9_]" "." pattern "${name}")
  list(FILTER sources INCLUDE REGEX "${pattern}")
  get_target_property(source_directory ${target} SOURCE_DIR)
  foreach(source IN LISTS sources)
    get_filename_component(source "${source}" ABSOLUTE BASE_DIR "${source_directory}")
    set(compiled_file "${source}")
    if(source MATCHES "${pattern}\\.[A-Z0-9]+\\.cpp$")
      file(STRINGS "${source}" wrapper_line ENCODING UTF-8 LIMIT_COUNT 1)
      string(REGEX REPLACE "^#include \"(.*)\"$" "\\1" included_path "${wrapper_line}")
      get_filename_component(compiled_file "${included_path}" ABSOLUTE BASE_DIR "${source}/..")
    endif()
    if(compiled_file STREQUAL "${CMAKE_SOURCE_DIR}/${path}")
      set_property(SOURCE "${source}" TARGET_DIRECTORY ${target} APPEND PROPERTY COMPILE_OPTIONS ${ARGN})
    endif()
  endforeach()
endfunction()

# Write the header that restricts dispatch to the comma-separated `types`, and set `output_variable` to its path.
function(forge_write_narrowing_header output_variable types)
  string(REPLACE "," "-" name "${types}")
  string(REGEX REPLACE "([^,]+),?" "#define \\1_FORGE_KEPT ~,~\n#define k\\1_FORGE_KEPT ~,~\n"
    type_macros "${types}")
  file(READ "${FORGE_MODULE_DIR}/narrow.h" dispatch_macros)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${FORGE_MODULE_DIR}/narrow.h")
  set("${output_variable}" "${FORGE_BUILD_DIR}/narrow/${name}.h" PARENT_SCOPE)
  file(CONFIGURE OUTPUT "${FORGE_BUILD_DIR}/narrow/${name}.h" CONTENT "@type_macros@@dispatch_macros@" @ONLY)
endfunction()
