// nvcc parses the host's headers itself: <cmath> fails if glibc is too new, and <functional> if GCC is too new.
#include <cmath>
#include <functional>

#include "tensor.h"

__global__ void scale(const float* values, float* results) {
  results[threadIdx.x] = values[threadIdx.x] * rsqrtf(2.0f);
}

void launch(const Tensor& tensor, float* results, const std::function<int()>& threads) {
  tensor.print(nullptr);
  scale<<<1, threads()>>>(tensor.const_data_ptr<float>(), results);
}
