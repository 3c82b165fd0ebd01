if(SKBUILD AND NOT CMAKE_INSTALL_PREFIX STREQUAL "${SKBUILD_PLATLIB_DIR}/tinytorch")
  message(FATAL_ERROR "The install prefix must be the package directory.")
endif()

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import os; print(*os.environ, sep=';', end='')"
  OUTPUT_VARIABLE names)
list(FILTER names INCLUDE REGEX "^(USE|BUILD|CMAKE)_")
foreach(name IN LISTS names)
  set(${name} "$ENV{${name}}" CACHE STRING "From the environment" FORCE)
endforeach()

set(GLOB_OPTIONS CONFIGURE_DEPENDS)

function(add_python_parts)
  Python_add_library(_C MODULE WITH_SOABI tinytorch/csrc/stub.c)
  target_link_libraries(_C PRIVATE tinytorch_python)
  set_target_properties(_C PROPERTIES LIBRARY_OUTPUT_DIRECTORY tinytorch INSTALL_RPATH "$ORIGIN/lib")
  if(SKBUILD)
    install(TARGETS _C DESTINATION "${SKBUILD_PLATLIB_DIR}/tinytorch")
    install(FILES tinytorch/version.py tinytorch/run.py DESTINATION "${SKBUILD_PLATLIB_DIR}/tinytorch")
    include(cmake/FileMirroring.cmake)
  endif()
  include(cmake/PostBuildSteps.cmake)
endfunction()
