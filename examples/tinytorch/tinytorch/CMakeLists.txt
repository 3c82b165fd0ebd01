add_library(tinytorch_python SHARED csrc/Module.cpp)
target_link_libraries(tinytorch_python PRIVATE tinytorch_cpu Python::Module)
if(USE_CUDA)
  target_link_libraries(tinytorch_python PRIVATE tinytorch_cuda)
endif()
install(TARGETS tinytorch_python DESTINATION lib)

add_custom_target(
  gen_tinytorch_version ALL
  "${Python_EXECUTABLE}" tools/generate_version.py --cuda-version=${CMAKE_CUDA_COMPILER_VERSION}
  BYPRODUCTS "${CMAKE_CURRENT_SOURCE_DIR}/version.py"
  COMMENT "Regenerating version file"
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  VERBATIM)
add_dependencies(tinytorch_python gen_tinytorch_version)
