#include <ATen/DispatchStub.h>
#include <tinytorch/csrc/generated/Operators.h>

#include <stdexcept>

namespace at {

#define DEFINE_STUB(name) DispatchStub name##_stub;
FORALL_OPERATORS(DEFINE_STUB)

Kernel DispatchStub::kernel_for(Device device) const {
  const Kernel kernel = device == Device::CPU ? cpu : cuda;
  if (kernel == nullptr) {
    throw std::runtime_error("this build has no kernel for that operator on that device");
  }
  return kernel;
}

} // namespace at
