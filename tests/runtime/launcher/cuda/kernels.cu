// Enough kernels to be split into modules, and a program that checks their results on a GPU.
#include <cassert>
#include <cstdio>

#include "scale.h"

__device__ int counter;
__constant__ int offsets[2];
extern __shared__ int dynamic_tile[];

__device__ __noinline__ int square(int value) { return value * value; }

__global__ void increment_counter(int* output) { *output = counter += offsets[1]; }

template <int N>
__global__ void scale_value(int* output) {
  __shared__ int tile[32];
  tile[threadIdx.x] = dynamic_tile[threadIdx.x] = *output;
  __syncthreads();
  int value = tile[0] + dynamic_tile[0];
#pragma unroll
  for (int step = 0; step < 400; ++step) value = (value ^ step) + output[1];
  if (N == 1) assert(value != -1);
  if (N == 2 && value == -1) printf("%d\n", N);
  *output = square(N) * SCALE + (value == -1);
}

__global__ void read_counter(int* output) { *output = counter + 100; }

template <int N>
int count_wrong_results(int* buffer) {
  scale_value<N><<<1, 1, 4>>>(buffer);
  cudaDeviceSynchronize();
  int wrong_count = *buffer != N * N * SCALE;
  if constexpr (N > 0) wrong_count += count_wrong_results<N - 1>(buffer);
  return wrong_count;
}

int main() {
  int* buffer;
  if (cudaMallocManaged(&buffer, 8) != cudaSuccess) return 77;
  buffer[0] = buffer[1] = 0;
  const int host_offsets[2] = {0, 7};
  cudaMemcpyToSymbol(offsets, host_offsets, sizeof host_offsets);
  increment_counter<<<1, 1>>>(buffer);
  read_counter<<<1, 1>>>(buffer);
  cudaDeviceSynchronize();
  int wrong_count = *buffer != 107;
  wrong_count += count_wrong_results<4>(buffer);
  printf("wrong results: %d\n", wrong_count);
  return cudaGetLastError();
}
