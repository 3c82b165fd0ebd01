#include <ATen/Context.h>

at::CudaHooks at::cuda_hooks;
