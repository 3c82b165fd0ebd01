#include <ATen/Config.h>
#include <ATen/Context.h>

#if USE_CUDNN
#include <cudnn.h>
#endif

static int device_count() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

static bool register_hooks() {
#ifndef __CUDA_ARCH__
  at::cuda_hooks.runtime_version = CUDART_VERSION;
#endif
#if USE_CUDNN
  at::cuda_hooks.cudnn_version = static_cast<int>(cudnnGetVersion());
#endif
  at::cuda_hooks.device_count = device_count;
  return true;
}

[[maybe_unused]] static const bool registered = register_hooks();
