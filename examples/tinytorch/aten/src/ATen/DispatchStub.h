#pragma once

#include <cstddef>

namespace at {

enum class Device { CPU, CUDA };

using Kernel = void (*)(const double* left, const double* right, double* out, std::size_t size);

// Kernels fill their slot when their library loads, so the core never names them.
struct DispatchStub {
  Kernel cpu = nullptr;
  Kernel cuda = nullptr;

  // Throws when the device has no kernel.
  Kernel kernel_for(Device device) const;
};

#define REGISTER_DISPATCH(stub, device, kernel) \
  [[maybe_unused]] static const bool stub##_##device##_registered = (at::stub.device = kernel, true)

} // namespace at
