# Implements the -asan and -ubsan preset suffixes. Third-party code is not instrumented: the build runs some of it, such
# as protoc, and uninstrumented objects can come from the compiler cache.

function(forge_add_sanitizer_flags targets)
  if(NOT FORGE_SANITIZER_FLAGS)
    return()
  endif()
  # Reports need line numbers. A build type with debug information has them already.
  set(flags ${FORGE_SANITIZER_FLAGS} "$<$<NOT:$<CONFIG:Debug,RelWithDebInfo>>:-g1>")
  string(REPLACE "," "$<COMMA>" link_flags "${FORGE_SANITIZER_LINK_FLAGS}")
  foreach(target IN LISTS targets)
    get_target_property(type ${target} TYPE)
    get_target_property(source_directory ${target} SOURCE_DIR)
    file(RELATIVE_PATH source_directory "${CMAKE_SOURCE_DIR}" "${source_directory}")
    if(type MATCHES "^(UTILITY|INTERFACE_LIBRARY)$" OR source_directory MATCHES "^third_party/")
      continue()
    endif()
    foreach(flag IN LISTS flags)
      set_property(TARGET ${target} APPEND PROPERTY COMPILE_OPTIONS "$<$<COMPILE_LANGUAGE:C,CXX>:${flag}>")
    endforeach()
    set_property(TARGET ${target} APPEND PROPERTY LINK_OPTIONS "$<HOST_LINK:${link_flags}>")
  endforeach()
endfunction()
