# The rules that setup.py adds to CMake's to make an importable package. Those that the checkout defines are skipped.

function(forge_add_package_rules)
  if(NOT BUILD_PYTHON)
    return()
  endif()
  if(NOT TARGET _C)
    forge_add_extension_module(_C stub.c)
    forge_add_extension_module(_C_flatbuffer stub_with_flatbuffer.c)
  endif()
  if(TARGET functorch)
    set(symlink "${FORGE_BUILD_DIR}/links/_C${FORGE_EXTENSION_SUFFIX}")
    file(MAKE_DIRECTORY "${FORGE_BUILD_DIR}/links")
    file(CREATE_LINK functorch.so "${symlink}" SYMBOLIC)
    install(FILES "${symlink}" DESTINATION ../functorch)
  endif()
  if(NOT EXISTS "${CMAKE_SOURCE_DIR}/cmake/FileMirroring.cmake")
    set(packaged_directory "../${FORGE_PACKAGE}gen/packaged")
    forge_install_sources("${packaged_directory}/ATen/native"
      aten/src/ATen/native/native_functions.yaml aten/src/ATen/native/tags.yaml)
    forge_install_sources("${packaged_directory}/ATen" aten/src/ATen/templates)
    forge_install_sources("${packaged_directory}" tools/autograd)
    forge_install_sources(utils/benchmark/utils/valgrind_wrapper
      third_party/valgrind-headers/callgrind.h third_party/valgrind-headers/valgrind.h)
  endif()
  enable_testing()
  add_test(NAME "import_${FORGE_PACKAGE}" COMMAND "${FORGE_PYTHON}" -c "import ${FORGE_PACKAGE}"
    WORKING_DIRECTORY "${CMAKE_SOURCE_DIR}")
endfunction()

function(forge_add_extension_module name stub_source)
  if(NOT EXISTS "${FORGE_PACKAGE_DIR}/csrc/${stub_source}")
    return()
  endif()
  set(target "forge${name}")
  add_library(${target} MODULE "${FORGE_PACKAGE_DIR}/csrc/${stub_source}")
  target_include_directories(${target} SYSTEM PRIVATE "${FORGE_PYTHON_INCLUDE_DIR}")
  target_link_libraries(${target} PRIVATE "${FORGE_PACKAGE}_python")
  set_target_properties(${target} PROPERTIES
    PREFIX ""
    OUTPUT_NAME "${name}"
    SUFFIX "${FORGE_EXTENSION_SUFFIX}"
    LIBRARY_OUTPUT_DIRECTORY "${FORGE_BUILD_DIR}"
    BUILD_WITH_INSTALL_RPATH ON
    INSTALL_RPATH "$ORIGIN/lib")
  install(TARGETS ${target} LIBRARY DESTINATION .)
endfunction()

# Install those of the remaining arguments that exist. They are files or directories, relative to the checkout.
function(forge_install_sources destination)
  foreach(path IN LISTS ARGN)
    if(IS_DIRECTORY "${CMAKE_SOURCE_DIR}/${path}")
      install(DIRECTORY "${path}" DESTINATION "${destination}" PATTERN __pycache__ EXCLUDE)
    elseif(EXISTS "${CMAKE_SOURCE_DIR}/${path}")
      install(FILES "${path}" DESTINATION "${destination}")
    endif()
  endforeach()
endfunction()
