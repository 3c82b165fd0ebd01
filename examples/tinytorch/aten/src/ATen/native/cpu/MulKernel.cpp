#include <tinytorch/csrc/generated/Operators.h>

static void mul_kernel(const double* left, const double* right, double* out, std::size_t size) {
  for (std::size_t i = 0; i < size; ++i) {
    out[i] = left[i] * right[i];
  }
}

REGISTER_DISPATCH(mul_stub, cpu, mul_kernel);
