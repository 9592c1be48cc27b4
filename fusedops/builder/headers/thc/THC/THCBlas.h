// Stands in for THC's matrix products. Each takes the arguments of cuBLAS's function of that name, with a state for the
// handle, letters for the operations, and factors by value.
#pragma once

#include <ATen/cuda/CUDAContext.h>
#include <TH/TH.h>

struct THCState;

namespace fusedops_th {

inline cublasOperation_t operation(char letter) { return transposes(letter) ? CUBLAS_OP_T : CUBLAS_OP_N; }

// THC took 64-bit sizes, and cuBLAS takes 32-bit ones.
inline int narrow(int64_t size) {
  TORCH_CHECK(size <= std::numeric_limits<int>::max(), "cuBLAS takes sizes below 2^31, and one is ", size);
  return static_cast<int>(size);
}

inline void check(cublasStatus_t status) {
  TORCH_CHECK(status == CUBLAS_STATUS_SUCCESS, "cuBLAS failed with status ", static_cast<int>(status));
}

}  // namespace fusedops_th

inline void THCudaBlas_Sgemm(THCState*, char on_a, char on_b, int64_t m, int64_t n, int64_t k, float alpha,
                             const float* a, int64_t a_pitch, const float* b, int64_t b_pitch, float beta, float* c,
                             int64_t c_pitch) {
  using namespace fusedops_th;
  check(cublasSgemm(at::cuda::getCurrentCUDABlasHandle(), operation(on_a), operation(on_b), narrow(m), narrow(n),
                    narrow(k), &alpha, a, narrow(a_pitch), b, narrow(b_pitch), &beta, c, narrow(c_pitch)));
}

inline void THCudaBlas_SgemmBatched(THCState*, char on_a, char on_b, int64_t m, int64_t n, int64_t k, float alpha,
                                    const float* const* a, int64_t a_pitch, const float* const* b, int64_t b_pitch,
                                    float beta, float* const* c, int64_t c_pitch, int64_t count) {
  using namespace fusedops_th;
  check(cublasSgemmBatched(at::cuda::getCurrentCUDABlasHandle(), operation(on_a), operation(on_b), narrow(m), narrow(n),
                           narrow(k), &alpha, a, narrow(a_pitch), b, narrow(b_pitch), &beta, c, narrow(c_pitch),
                           narrow(count)));
}

inline void THCudaBlas_Sgemv(THCState*, char on_a, int64_t m, int64_t n, float alpha, const float* a, int64_t a_pitch,
                             const float* x, int64_t x_step, float beta, float* y, int64_t y_step) {
  using namespace fusedops_th;
  check(cublasSgemv(at::cuda::getCurrentCUDABlasHandle(), operation(on_a), narrow(m), narrow(n), &alpha, a,
                    narrow(a_pitch), x, narrow(x_step), &beta, y, narrow(y_step)));
}
