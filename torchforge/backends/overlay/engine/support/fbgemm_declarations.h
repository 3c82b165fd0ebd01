// A stub for some of fbgemm's headers, used when neither the checkout nor the wheel has them. Half of the CPU kernels
// include those headers only for these few functions, which the wheel defines.
#ifndef FORGE_FBGEMM_DECLARATIONS
#define FORGE_FBGEMM_DECLARATIONS

#include <cstddef>
#include <cstdint>

namespace fbgemm {

using float16 = std::uint16_t;
enum class matrix_op_t { NoTranspose, Transpose };

bool fbgemmSupportedCPU();

template <typename T>
void transpose_simd(std::int64_t, std::int64_t, const T*, std::int64_t, T*, std::int64_t);

void FloatToFloat16_simd(const float*, float16*, std::size_t, bool clips = false);
void Float16ToFloat_simd(const float16*, float*, std::size_t);
void cblas_gemm_i64_i64acc(
    matrix_op_t, matrix_op_t, int, int, int, const std::int64_t*, int, const std::int64_t*, int, bool, std::int64_t*, int);

} // namespace fbgemm

#endif
