// Reductions in a fixed order, so that they repeat bit for bit.
#pragma once

#include "common/integer.cuh"

namespace fusedops {

struct Add {
  template <class R>
  __device__ __forceinline__ R operator()(R a, R b) const {
    return a + b;
  }
};

// Shared memory that `reduce` needs for kCount values a thread.
template <class R, int kCount>
constexpr size_t kReduceBytes = kWarp * kCount * sizeof(R);

// Combines each of `values` over groups of `group` threads, a multiple of a warp, and gives all of them the result.
// The whole block must call it.
template <class R, int kCount, class Combine = Add>
__device__ __forceinline__ void reduce(R (&values)[kCount], int group, Combine combine = {}) {
#pragma unroll
  for (int distance = kWarp / 2; distance; distance /= 2) {
#pragma unroll
    for (R& value : values) value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  if (group == kWarp) return;
  R* const shared = reinterpret_cast<R*>(shared_memory());
  const int warps = group / kWarp, warp = threadIdx.x / kWarp, first = warp / warps * warps;
  __syncthreads();  // An earlier call's results may still be being read.
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (threadIdx.x % kWarp == 0) shared[warp * kCount + i] = values[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values[i] = shared[first * kCount + i];
    for (int other = 1; other < warps; ++other) values[i] = combine(values[i], shared[(first + other) * kCount + i]);
  }
}

}  // namespace fusedops
