# Flags for the targets of one directory of the checkout, such as a bundled library that a newer compiler rejects.
#   FORGE_FOLDER_FLAGS   entries of DIRECTORY=FLAG FLAG, for C and C++

function(forge_add_directory_flags targets)
  foreach(entry IN LISTS FORGE_FOLDER_FLAGS)
    string(REGEX MATCH "^([^=]+)=(.+)$" matched "${entry}")
    set(directory "${CMAKE_SOURCE_DIR}/${CMAKE_MATCH_1}")
    separate_arguments(flags UNIX_COMMAND "${CMAKE_MATCH_2}")
    list(TRANSFORM flags REPLACE "^.+$" "$<$<COMPILE_LANGUAGE:C,CXX>:\\0>")
    foreach(target IN LISTS targets)
      get_target_property(source_directory ${target} SOURCE_DIR)
      cmake_path(IS_PREFIX directory "${source_directory}" NORMALIZE is_inside)
      if(is_inside)
        set_property(TARGET ${target} APPEND PROPERTY COMPILE_OPTIONS ${flags})
      endif()
    endforeach()
  endforeach()
endfunction()
