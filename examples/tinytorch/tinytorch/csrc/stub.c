/* The extension module only forwards to libtinytorch_python. */
#include <Python.h>

PyObject* tinytorch_create_module(void);

PyMODINIT_FUNC PyInit__C(void) {
  return tinytorch_create_module();
}
