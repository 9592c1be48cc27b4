// Moves a patch between global memory and one thread's registers.
//
// A quad is four neighbouring pixels, and a group is eight neighbouring channels. A patch is one group of one quad. It
// is whole vectors in a planar and in a channels-last tensor alike, so a thread changes the layout in its registers.
#pragma once

#include "common/dynamic.cuh"
#include "styled_act/styled_act.h"

namespace fusedops {

constexpr int kQuad = 4, kGroup = 8;
using Patch = float[kQuad][kGroup];

struct Place {
  int n, pixel, channel;  // Of the patch's first element.
  int pixels;             // In an image.
};

// kCount neighbouring elements. They are kept as bits, because converting them would wait for the load.
template <class T, int kCount>
struct Run {
  static constexpr int kPerPart = kCount < kPerPack<T> ? kCount : kPerPack<T>, kWords = kPerPart * sizeof(T) / 4;
  Words<kWords> parts[kCount / kPerPart];

  __device__ __forceinline__ void load(const T* from) {
#pragma unroll
    for (int i = 0; i < kCount / kPerPart; ++i) parts[i] = reinterpret_cast<const Words<kWords>*>(from)[i];
  }

  __device__ __forceinline__ void get(float* values) const {
#pragma unroll
    for (int i = 0; i < kCount / kPerPart; ++i) unpack<T>(parts[i], values + i * kPerPart);
  }

  static __device__ __forceinline__ void store(T* to, const float* values) {
#pragma unroll
    for (int i = 0; i < kCount / kPerPart; ++i)
      reinterpret_cast<Words<kWords>*>(to)[i] = pack<T, kWords>(values + i * kPerPart);
  }
};

template <class T>
__device__ __forceinline__ T* first_element(const Features& tensor, const Place& at) {
  return static_cast<T*>(tensor.data) + (tensor.channels_last
                                             ? (int64_t{at.n} * at.pixels + at.pixel) * tensor.channels + at.channel
                                             : (int64_t{at.n} * tensor.channels + at.channel) * at.pixels + at.pixel);
}

// Channels that a planar tensor lacks are zeros.
template <class T>
__device__ __forceinline__ void load_patch(const Features& x, const Place& at, Patch& patch) {
  const T* const from = first_element<T>(x, at);
  if (x.channels_last) {
    Run<T, kGroup> pixels[kQuad];
#pragma unroll
    for (int p = 0; p < kQuad; ++p) pixels[p].load(from + p * x.channels);
#pragma unroll
    for (int p = 0; p < kQuad; ++p) pixels[p].get(patch[p]);
    return;
  }
  Run<T, kQuad> planes[kGroup] = {};
#pragma unroll
  for (int c = 0; c < kGroup; ++c) {
    if (at.channel + c < x.channels) planes[c].load(from + c * at.pixels);
  }
#pragma unroll
  for (int c = 0; c < kGroup; ++c) {
    float quad[kQuad];
    planes[c].get(quad);
#pragma unroll
    for (int p = 0; p < kQuad; ++p) patch[p][c] = quad[p];
  }
}

template <class T>
__device__ __forceinline__ void store_patch(const Features& y, const Place& at, const Patch& patch) {
  T* const to = first_element<T>(y, at);
  if (y.channels_last) {
#pragma unroll
    for (int p = 0; p < kQuad; ++p) Run<T, kGroup>::store(to + p * y.channels, patch[p]);
    return;
  }
#pragma unroll
  for (int c = 0; c < kGroup; ++c) {
    const float quad[kQuad] = {patch[0][c], patch[1][c], patch[2][c], patch[3][c]};
    if (at.channel + c < y.channels) Run<T, kQuad>::store(to + c * at.pixels, quad);
  }
}

// One group's entries of a row of `count` floats. Those past its end are zeros.
__device__ __forceinline__ void load_group(const float* row, int channel, int count, float (&values)[kGroup]) {
  if (channel + kGroup <= count && reinterpret_cast<uintptr_t>(row) % sizeof(Pack) == 0) {
    Run<float, kGroup> run;
    run.load(row + channel);
    return run.get(values);
  }
#pragma unroll
  for (int c = 0; c < kGroup; ++c) values[c] = channel + c < count ? row[channel + c] : 0.f;
}

// The same for an image's row of factors. Without data they are ones.
__device__ __forceinline__ void load_factors(const Factors& factors, const Place& at, int count,
                                             float (&values)[kGroup]) {
#pragma unroll
  for (float& value : values) value = 1;
  if (factors.data) load_group(factors.data + int64_t{at.n} * factors.pitch, at.channel, count, values);
}

__device__ __forceinline__ void load_quad(const float* from, float (&values)[kQuad]) {
  unpack<float>(load_read_only(reinterpret_cast<const Pack*>(from)), values);
}

// Sets the channels from `count` on to zero.
__device__ __forceinline__ void clear_padding(const Place& at, int count, Patch& patch) {
  if (at.channel + kGroup <= count) return;
#pragma unroll
  for (int i = 0; i < kQuad * kGroup; ++i) {
    if (at.channel + i % kGroup >= count) patch[i / kGroup][i % kGroup] = 0;
  }
}

__device__ __forceinline__ float clamped(float value, float limit, bool keep_nan) {
  return keep_nan && value != value ? value : fminf(fmaxf(value, -limit), limit);
}

}  // namespace fusedops
