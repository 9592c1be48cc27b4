// Neighbouring elements that a thread loads or stores with one instruction.
#pragma once

#include "common/numeric.cuh"

namespace fusedops {

template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T item[kCount];

  static __device__ __forceinline__ Vector load(const void* data, int64_t at) {
    return *reinterpret_cast<const Vector*>(static_cast<const T*>(data) + at);
  }

  template <class R>
  static __device__ __forceinline__ void store(void* data, int64_t at, const R (&values)[kCount]) {
    Vector out;
#pragma unroll
    for (int i = 0; i < kCount; ++i) out.item[i] = narrow<T>(values[i]);
    *reinterpret_cast<Vector*>(static_cast<T*>(data) + at) = out;
  }

  __device__ __forceinline__ auto operator[](int i) const { return widen(item[i]); }
};

}  // namespace fusedops
