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
  R value;
  with_storage<double>(
      dtype, [&](auto element) { value = static_cast<R>(widen(static_cast<const decltype(element)*>(data)[index])); });
  return value;
}

template <class R>
__device__ __forceinline__ void store_any(void* data, DType dtype, int64_t index, R value) {
  with_storage<double>(dtype, [&](auto element) {
    using T = decltype(element);
    static_cast<T*>(data)[index] = narrow<T>(static_cast<Real<T>>(value));
  });
}

// What storing the value and loading it again would give.
__device__ __forceinline__ float round_to(DType dtype, float value) {
  if (dtype == DType::kFloat16) return widen(narrow<Half>(value));
  return dtype == DType::kBFloat16 ? widen(narrow<BFloat16>(value)) : value;
}

}  // namespace fusedops
