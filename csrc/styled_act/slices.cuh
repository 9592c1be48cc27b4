// How the kernels for the pass's derivatives share out an image. patch.cuh has the other terms.
//
// A slice is 32 neighbouring channels. A warp takes one slice of one image: its lanes hold the slice's four groups for
// eight quads, and move on through the image together. Each lane so keeps its channels, and their sums in registers.
#pragma once

#include "common/integer.cuh"
#include "styled_act/patch.cuh"

namespace fusedops {
inline namespace styled_backward {

constexpr int kWarps = 4, kTeam = 4, kStep = kWarp / kTeam * kQuad;
enum SumRow { kScales, kStyles, kBias, kStrength, kFirstPlane };

// A warp's number is [n, part, slice].
template <class Params>
struct Job {
  Params params;
  Divider slices, parts;
  int warps;
};

template <class Params>
Status launch_on_slices(void (*kernel)(Job<Params>), const Params& params, Stream stream) {
  const int64_t warps = int64_t{params.forward.batch} * params.parts * params.slices;
  if (warps > INT32_MAX - kWarps) return kTooLarge;
  return launch(kernel, ceil_div(warps, kWarps), kWarps * kWarp, 0, stream,
                Job<Params>{params, Divider(params.slices), Divider(params.parts), static_cast<int>(warps)});
}

// Where a lane works. Its warp is past the last unless `is_real`.
struct Lane {
  Place at;
  int slice, part, number;
  bool is_real;

  template <class Params>
  __device__ __forceinline__ explicit Lane(const Job<Params>& job) : number(threadIdx.x % kWarp) {
    const StyledActParams& p = job.params.forward;
    at = {static_cast<int>(blockIdx.x * kWarps + threadIdx.x / kWarp), 0, 0, p.height * p.width};
    is_real = at.n < job.warps;
    slice = job.slices.peel(at.n), part = job.parts.peel(at.n);
    at.channel = (slice * kTeam + number % kTeam) * kGroup;
  }
};

__device__ __forceinline__ Features like(const Features& tensor, const void* data) {
  return {const_cast<void*>(data), tensor.dtype, tensor.channels, tensor.channels_last};
}

__device__ __forceinline__ void store_features(const Features& tensor, const Place& at, const Patch& patch) {
  if (at.channel < tensor.channels)
    with_storage<float>(tensor.dtype, [&](auto element) { store_patch<decltype(element)>(tensor, at, patch); });
}

__device__ __forceinline__ void load_features(const Features& tensor, const Place& at, int channels, Patch& patch) {
  with_storage<float>(tensor.dtype, [&](auto element) { load_patch<decltype(element)>(tensor, at, patch); });
  clear_padding(at, channels, patch);
}

// Sums each value over the lanes whose numbers differ only in the bits from `first` up to below `end`.
template <int kCount>
__device__ __forceinline__ void add_across(float (&values)[kCount], int first, int end) {
#pragma unroll 1
  for (int distance = first; distance < end; distance *= 2) {
#pragma unroll
    for (float& value : values) value += __shfl_xor_sync(kAllLanes, value, distance);
  }
}

// The whole warp must call it. `sums` has a group for each row.
template <class Params, int kCount>
__device__ __forceinline__ void store_sums(const Params& params, const Place& at, int part, float (&sums)[kCount]) {
  constexpr int kRows = kCount / kGroup;
  add_across(sums, kTeam, kWarp);
  const int width = params.slices * kTeam * kGroup;
  float* const to = params.sums + (int64_t{at.n} * params.parts + part) * kRows * width + at.channel;
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (threadIdx.x % kWarp < kTeam) Run<float, kGroup>::store(to + row * width, sums + row * kGroup);
  }
}

}  // namespace styled_backward
}  // namespace fusedops
