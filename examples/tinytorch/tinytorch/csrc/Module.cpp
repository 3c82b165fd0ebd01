#include <Python.h>

#include <ATen/Apply.h>
#include <ATen/Context.h>
#include <tinytorch/csrc/generated/Operators.h>

#include <exception>

namespace {

int to_values(PyObject* list, void* address) {
  auto& values = *static_cast<at::Values*>(address);
  for (Py_ssize_t i = 0; i < PyList_Size(list); ++i) {
    values.push_back(PyFloat_AsDouble(PyList_GetItem(list, i)));
  }
  return PyErr_Occurred() == nullptr;
}

template <at::DispatchStub& stub>
PyObject* call(PyObject*, PyObject* arguments) {
  at::Values left, right;
  int on_cuda = 0;
  if (!PyArg_ParseTuple(arguments, "O&O&p", to_values, &left, to_values, &right, &on_cuda)) {
    return nullptr;
  }
  try {
    const at::Values out = at::apply(stub, on_cuda ? at::Device::CUDA : at::Device::CPU, left, right);
    PyObject* list = PyList_New(out.size());
    for (std::size_t i = 0; list != nullptr && i < out.size(); ++i) {
      PyList_SetItem(list, i, PyFloat_FromDouble(out[i]));
    }
    return list;
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
    return nullptr;
  }
}

PyObject* cuda_info(PyObject*, PyObject*) {
  const at::CudaHooks& hooks = at::cuda_hooks;
  const int devices = hooks.device_count ? hooks.device_count() : 0;
  return Py_BuildValue("{sisisi}", "runtime", hooks.runtime_version, "cudnn", hooks.cudnn_version, "devices", devices);
}

#define BIND(name) {#name, call<at::name##_stub>, METH_VARARGS, nullptr},
PyMethodDef methods[] = {FORALL_OPERATORS(BIND){"cuda_info", cuda_info, METH_NOARGS, nullptr}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tinytorch._C", nullptr, -1, methods};

} // namespace

extern "C" PyObject* tinytorch_create_module() {
  return PyModule_Create(&definition);
}
