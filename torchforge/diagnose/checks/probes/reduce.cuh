// CUB and Thrust come with the toolkit, and some releases of them do not compile with some host compilers.
#include <cub/cub.cuh>
#include <thrust/complex.h>

__global__ void sum_magnitudes(float* values) {
  using Reduce = cub::BlockReduce<float, 32>;
  __shared__ Reduce::TempStorage storage;
  values[0] = Reduce(storage).Sum(thrust::abs(thrust::complex<float>(values[threadIdx.x])));
}
