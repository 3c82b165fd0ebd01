#pragma once

namespace at {

// Filled in by the CUDA library, when there is one.
struct CudaHooks {
  int runtime_version = 0;
  int cudnn_version = 0;
  int (*device_count)() = nullptr;
};

extern CudaHooks cuda_hooks;

} // namespace at
