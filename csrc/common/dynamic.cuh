// Elements whose dtype is known only at run time, for paths where a kernel per combination would cost too much code.
#pragma once

#include "common/numeric.cuh"

namespace fusedops {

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
