// Makes the headers of CUDA 12.1 report release 12.0, for a failure that depends only on that macro.
#include <cuda.h>
#undef CUDA_VERSION
#define CUDA_VERSION 12000
