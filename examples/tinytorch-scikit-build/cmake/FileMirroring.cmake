# This file is copied twice: by the configure, and by the install.
configure_file(tinytorch/run.py "${PROJECT_SOURCE_DIR}/tools/shared/_utils_internal.py" COPYONLY)
install(FILES tinytorch/run.py RENAME _utils_internal.py DESTINATION "${SKBUILD_PLATLIB_DIR}/tools/shared")

# The generators are shipped inside the generator package, where the glob for their inputs finds them again.
install(FILES aten/src/ATen/native/native_functions.yaml
  DESTINATION "${SKBUILD_PLATLIB_DIR}/tinytorchgen/packaged/ATen/native")
install(DIRECTORY tools DESTINATION "${SKBUILD_PLATLIB_DIR}/tinytorchgen/packaged" PATTERN __pycache__ EXCLUDE PATTERN shared EXCLUDE)
