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

struct Largest {
  __device__ __forceinline__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Shared memory that `reduce` needs for kCount values a thread.
template <class R, int kCount>
constexpr size_t kReduceBytes = kWarp * kCount * sizeof(R);

// Combines each of `values` over a warp, and gives all its lanes the result.
template <class R, int kCount, class Combine = Add>
__device__ __forceinline__ void reduce_warp(R (&values)[kCount], Combine combine = {}) {
#pragma unroll
  for (int distance = kWarp / 2; distance; distance /= 2) {
#pragma unroll
    for (R& value : values) value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
}

// The same over groups of `group` threads, a multiple of a warp. The whole block must call it. Combining with
// `neutral` must change nothing.
template <class R, int kCount, class Combine = Add>
__device__ __forceinline__ void reduce(R (&values)[kCount], int group, Combine combine = {}, R neutral = 0) {
  reduce_warp(values, combine);
  if (group == kWarp) return;
  R* const shared = reinterpret_cast<R*>(shared_memory());
  const int warps = group / kWarp, warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, first = warp / warps * warps;
  __syncthreads();  // An earlier call's results may still be being read.
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (lane == 0) shared[i * kWarp + warp] = values[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = lane < warps ? shared[i * kWarp + first + lane] : neutral;
  reduce_warp(values, combine);
}

}  // namespace fusedops
