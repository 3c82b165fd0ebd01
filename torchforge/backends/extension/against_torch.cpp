// These calls link only if this compiler mangles strings and templates as the compiler of torch did.
#include <ATen/core/TensorBase.h>

template <typename Tensor>
auto get_data(const Tensor& tensor, int) -> decltype(tensor.template const_data_ptr<float>()) {
  return tensor.template const_data_ptr<float>();
}

// The fallback for torch before 2.1, which has no const_data_ptr.
template <typename Tensor>
const float* get_data(const Tensor& tensor, long) {
  return tensor.template data_ptr<float>();
}

bool use_torch(const at::TensorBase& tensor) {
  return get_data(tensor, 0) && c10::Device(tensor.toString()).is_cpu();
}
