#pragma once

#include <ATen/DispatchStub.h>

#include <vector>

namespace at {

using Values = std::vector<double>;

Values apply(const DispatchStub& stub, Device device, const Values& left, const Values& right);

} // namespace at
