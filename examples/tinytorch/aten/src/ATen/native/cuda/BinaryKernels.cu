#include <tinytorch/csrc/generated/Operators.h>

#include <stdexcept>

namespace {

struct Add {
  __device__ double operator()(double left, double right) const { return left + right; }
};

struct Mul {
  __device__ double operator()(double left, double right) const { return left * right; }
};

template <typename Operation>
__global__ void elementwise(double* left, const double* right, std::size_t size) {
  const std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < size) {
    left[i] = Operation{}(left[i], right[i]);
  }
}

void check(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(cudaGetErrorString(status));
  }
}

struct DeviceCopy {
  double* data = nullptr;

  DeviceCopy(const double* values, std::size_t size) {
    check(cudaMalloc(&data, size * sizeof(double)));
    check(cudaMemcpy(data, values, size * sizeof(double), cudaMemcpyHostToDevice));
  }
  ~DeviceCopy() { cudaFree(data); }
};

template <typename Operation>
void launch(const double* left, const double* right, double* out, std::size_t size) {
  constexpr unsigned threads = 256;
  const DeviceCopy result(left, size), other(right, size);
  elementwise<Operation><<<size / threads + 1, threads>>>(result.data, other.data, size);
  check(cudaGetLastError());
  check(cudaMemcpy(out, result.data, size * sizeof(double), cudaMemcpyDeviceToHost));
}

} // namespace

REGISTER_DISPATCH(add_stub, cuda, launch<Add>);
REGISTER_DISPATCH(mul_stub, cuda, launch<Mul>);
