// Stands in for the TH library's headers, which torch 1.11 removed. It has the parts that extensions commonly use.
#pragma once

#include <ATen/ATen.h>

#define THAssert TORCH_INTERNAL_ASSERT
#define THError(...) TORCH_CHECK(false, __VA_ARGS__)
#define THArgCheck(condition, index, ...) TORCH_CHECK(condition, __VA_ARGS__)

// BLAS's matrix products. A matrix is stored column by column, and `pitch` is the elements from one column to the next.
namespace fusedops_th {

inline bool transposes(char operation) { return operation != 'n' && operation != 'N'; }

// The matrix at `data` after `operation`, which leaves it with this many rows and columns.
template <class T>
at::Tensor matrix(const T* data, char operation, int64_t rows, int64_t columns, int64_t pitch) {
  const int64_t down = transposes(operation) ? pitch : 1, across = transposes(operation) ? 1 : pitch;
  return at::from_blob(const_cast<T*>(data), {rows, columns}, {down, across}, c10::CppTypeToScalarType<T>::value);
}

// c = alpha * a * b + beta * c, where a is m by k and b is k by n after their operations.
template <class T>
void gemm(char on_a, char on_b, int64_t m, int64_t n, int64_t k, T alpha, const T* a, int64_t a_pitch, const T* b,
          int64_t b_pitch, T beta, T* c, int64_t c_pitch) {
  matrix(c, 'n', m, n, c_pitch).addmm_(matrix(a, on_a, m, k, a_pitch), matrix(b, on_b, k, n, b_pitch), beta, alpha);
}

// y = alpha * a * x + beta * y, where a is m by n before its operation. A vector is a row whose pitch is its step.
template <class T>
void gemv(char on_a, int64_t m, int64_t n, T alpha, const T* a, int64_t a_pitch, const T* x, int64_t x_step, T beta,
          T* y, int64_t y_step) {
  const bool flips = transposes(on_a);
  gemm<T>('n', flips ? 'n' : 't', 1, flips ? n : m, flips ? m : n, alpha, x, x_step, a, a_pitch, beta, y, y_step);
}

}  // namespace fusedops_th

#define THFloatBlas_gemm fusedops_th::gemm<float>
#define THFloatBlas_gemv fusedops_th::gemv<float>
#define THDoubleBlas_gemm fusedops_th::gemm<double>
#define THDoubleBlas_gemv fusedops_th::gemv<double>
