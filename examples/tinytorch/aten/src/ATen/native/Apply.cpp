#include <ATen/Apply.h>
#include <ATen/Config.h>

#include <algorithm>
#include <stdexcept>

namespace at {

Values apply(const DispatchStub& stub, Device device, const Values& left, const Values& right) {
  if (USE_BOUNDS_CHECKS && left.size() != right.size()) {
    throw std::runtime_error("the operands differ in size");
  }
  Values out(std::min(left.size(), right.size()));
  stub.kernel_for(device)(left.data(), right.data(), out.data(), out.size());
  return out;
}

} // namespace at
