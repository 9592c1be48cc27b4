// Elements whose dtype is known only at run time, for paths where a kernel per combination would cost too much code.
#pragma once

#include "common/numeric.cuh"

namespace fusedops {

// Calls `body` with a value of the storage type, which is float64 only if the arithmetic's type R is.
template <class R, class Body>
__device__ __forceinline__ void with_storage(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(float{});
  if constexpr (sizeof(R) == 8) {
    if (dtype == DType::kFloat64) return body(double{});
  }
  return dtype == DType::kFloat16 ? body(Half{}) : body(BFloat16{});
}

template <class R>
__device__ __forceinline__ R load_any(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[index];
  if (dtype == DType::kFloat16) return widen(static_cast<const Half*>(data)[index]);
  if (dtype == DType::kBFloat16) return widen(static_cast<const BFloat16*>(data)[index]);
  return static_cast<R>(static_cast<const double*>(data)[index]);
}

template <class R>
__device__ __forceinline__ void store_any(void* data, DType dtype, int64_t index, R value) {
  if (dtype == DType::kFloat32) static_cast<float*>(data)[index] = static_cast<float>(value);
  if (dtype == DType::kFloat16) static_cast<Half*>(data)[index] = narrow<Half>(static_cast<float>(value));
  if (dtype == DType::kBFloat16) static_cast<BFloat16*>(data)[index] = narrow<BFloat16>(static_cast<float>(value));
  if (dtype == DType::kFloat64) static_cast<double*>(data)[index] = value;
}

// What storing the value and loading it again would give.
__device__ __forceinline__ float round_to(DType dtype, float value) {
  if (dtype == DType::kFloat16) return widen(narrow<Half>(value));
  return dtype == DType::kBFloat16 ? widen(narrow<BFloat16>(value)) : value;
}

}  // namespace fusedops
