// The pass between two convolutions. styled_act.h has the formula and the layouts, and patch.cuh the terms.
//
// A team is the few neighbouring lanes of a warp that share a quad, and take its groups in turn. The sums for toRGB are
// completed within the team. Without toRGB, a quad's groups are also divided into slices, each with a block of its own.
#include "styled_act/styled_act.h"

#include "common/integer.cuh"
#include "styled_act/patch.cuh"

namespace fusedops {
inline namespace styled {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;
constexpr int kTaps = 4;

// A block's number is [n, down, across, slice]. With a blur, a block's warps take the same columns of neighbouring
// rows, so that the rows which they share are in L1. Without one, an image is one long row.
struct Job {
  StyledActParams params;
  Divider slices, across, down;
  int team_bits, groups;
};

template <class T>
__device__ __forceinline__ void load_blurred(const StyledActParams& p, const Place& at, int row, int column,
                                             Patch& patch) {
  constexpr int kColumns = kQuad + kTaps - 1;
  const int channels = p.x.channels;
  const int64_t pair_of_rows = int64_t{p.width / 2 + 1} * 4 * channels;
  const T* const image = static_cast<const T*>(p.x.data) +
                         (at.n * (p.height / 2 + 1) * pair_of_rows + int64_t{column} * 2 * channels + at.channel);
#pragma unroll 1
  for (int tap = row == 0; tap < kTaps; ++tap) {
    const int input = row + tap - 1;
    const T* const line = image + (input / 2 * pair_of_rows + input % 2 * 2 * channels);
    Run<T, kGroup> pixels[kColumns] = {};
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {  // Input j is in column `column + j - 1`.
      if (j || column) pixels[j].load(line + (((j + 1) / 2 - 1) * 4 + (j + 1) % 2) * channels);
    }
    float weights[kTaps];
#pragma unroll
    for (int k = 0; k < kTaps; ++k) weights[k] = __ldg(p.blur + (kTaps - tap) * kTaps - 1 - k);
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      float values[kGroup];
      pixels[j].get(values);
#pragma unroll
      for (int q = greater(j - kTaps + 1, 0); q <= lesser(j, kQuad - 1); ++q) {
#pragma unroll
        for (int c = 0; c < kGroup; ++c) patch[q][c] += weights[j - q] * values[c];
      }
    }
  }
}

__device__ __forceinline__ void activate(const StyledActParams& p, const Place& at, const float (&noise)[kQuad],
                                         Patch& patch) {
  float scales[kGroup], bias[kGroup] = {};
  load_factors(p.scales, at, p.channels, scales);
  if (p.bias) load_group(p.bias, at.channel, p.channels, bias);
#pragma unroll
  for (int i = 0; i < kQuad * kGroup; ++i) {
    float& value = patch[i / kGroup][i % kGroup];
    value = value * scales[i % kGroup] + bias[i % kGroup] + noise[i / kGroup];
    value *= value < 0 ? p.slope * p.gain : p.gain;
  }
  if (p.clamp < 0) return;
  const auto clamp_all = [&](bool keep_nan) {
#pragma unroll
    for (int i = 0; i < kQuad * kGroup; ++i)
      patch[i / kGroup][i % kGroup] = clamped(patch[i / kGroup][i % kGroup], p.clamp, keep_nan);
  };
  p.keep_nan ? clamp_all(true) : clamp_all(false);
}

__device__ __forceinline__ void add_to_rgb(const StyledActParams& p, const Place& at, const Patch& patch,
                                           float (&sums)[kMaxPlanes][kQuad]) {
  float styles[kGroup];
  load_group(p.rgb.styles + int64_t{at.n} * p.channels, at.channel, p.channels, styles);
#pragma unroll
  for (int k = 0; k < kMaxPlanes; ++k) {
    if (k >= p.rgb.planes) break;
    float weights[kGroup];
    load_group(p.rgb.weight + k * p.channels, at.channel, p.channels, weights);
#pragma unroll
    for (int c = 0; c < kGroup; ++c) {
#pragma unroll
      for (int q = 0; q < kQuad; ++q) sums[k][q] += patch[q][c] * (weights[c] * styles[c]);
    }
  }
}

// Every lane must call it. A team has at least four members, and member k stores plane k.
__device__ __forceinline__ void finish_rgb(const StyledActParams& p, const Place& at, int team, bool real,
                                           float (&sums)[kMaxPlanes][kQuad]) {
#pragma unroll 1
  for (int distance = team / 2; distance; distance /= 2) {
#pragma unroll
    for (int i = 0; i < kMaxPlanes * kQuad; ++i)
      sums[i / kQuad][i % kQuad] += __shfl_xor_sync(kAllLanes, sums[i / kQuad][i % kQuad], distance);
  }
  const int k = threadIdx.x & (team - 1);
  if (!real || k >= p.rgb.planes) return;
  const int64_t index = (int64_t{at.n} * p.rgb.planes + k) * at.pixels + at.pixel;
  float skip[kQuad] = {}, image[kQuad];
  if (p.rgb.skip) load_quad(p.rgb.skip + index, skip);
  const float bias = p.rgb.bias ? p.rgb.bias[k] : 0.f;
#pragma unroll
  for (int q = 0; q < kQuad; ++q) {
    const float value = (k == 0 ? sums[0][q] : k == 1 ? sums[1][q] : sums[2][q]) * p.rgb.gain + bias;
    image[q] = (p.rgb.clamp < 0 ? value : clamped(value, p.rgb.clamp, p.keep_nan)) + skip[q];
  }
  Run<float, kQuad>::store(p.rgb.image + index, image);
}

template <class T, bool kBlur, bool kRgb>
__global__ void __launch_bounds__(kThreads, kBlur && sizeof(T) == 4 ? 2 : 3) styled_act_kernel(const Job job) {
  const StyledActParams& p = job.params;
  Place at = {static_cast<int>(blockIdx.x), 0, 0, p.height * p.width};
  const int slice = job.slices.peel(at.n), across = job.across.peel(at.n), down = job.down.peel(at.n);
  const int team = 1 << job.team_bits, member = threadIdx.x & (team - 1);
  constexpr int kInRow = kBlur ? kWarp : kThreads;
  const int row = kBlur ? down * kWarps + threadIdx.x / kWarp : 0;
  const int column = (across * (kInRow >> job.team_bits) + (threadIdx.x % kInRow >> job.team_bits)) * kQuad;
  const bool real = kBlur ? row < p.height && column < p.width : column < at.pixels;
  at.pixel = row * p.width + column;

  float noise[kQuad] = {}, sums[kMaxPlanes][kQuad] = {};
  if (real && p.noise.data) load_quad(p.noise.data + int64_t{at.n} * p.noise.pitch + at.pixel, noise);
  const float strength = p.noise_strength ? *p.noise_strength : 1.f;
#pragma unroll 1
  for (int group = slice * team + member; real && group < job.groups; group += job.slices.divisor * team) {
    at.channel = group * kGroup;
    Patch patch = {};
    if (at.channel < p.channels) {
      kBlur ? load_blurred<T>(p, at, row, column, patch) : load_patch<T>(p.x, at, patch);
      const float scaled[kQuad] = {noise[0] * strength, noise[1] * strength, noise[2] * strength, noise[3] * strength};
      activate(p, at, scaled, patch);
    }
    clear_padding(at, p.channels, patch);
    if (kRgb) add_to_rgb(p, at, patch, sums);
    if (!p.y.data || at.channel >= p.y.channels) continue;
    if (p.styles.data) {
      float styles[kGroup];
      load_group(p.styles.data + int64_t{at.n} * p.styles.pitch, at.channel, p.channels, styles);
#pragma unroll
      for (int i = 0; i < kQuad * kGroup; ++i) patch[i / kGroup][i % kGroup] *= styles[i % kGroup];
    }
    with_storage<float>(p.y.dtype, [&](auto element) { store_patch<decltype(element)>(p.y, at, patch); });
  }

  if (kRgb) finish_rgb(p, at, team, real, sums);
}

template <class T>
Status run(const StyledActParams& p, Stream stream) {
  if (p.blur && p.rgb.image) return "a blur and toRGB cannot share a pass";
  const int groups = ceil_div(p.y.data ? greater(p.y.channels, p.channels) : p.channels, kGroup);
  // Four members read or write at least 64 neighbouring bytes in either layout. Larger teams suit channels-last alone,
  // and are for sums that would otherwise leave few threads much to do.
  const int64_t quads = int64_t{p.height} * p.width / kQuad;
  constexpr int64_t kEnoughThreads = 1 << 17;
  int bits = 2;
  while (p.rgb.image && bits < 5 && 1 << bits < groups && (p.batch * quads << bits) < kEnoughThreads) ++bits;
  const int64_t slices = p.rgb.image ? 1 : ceil_div(groups, 1 << bits);
  const int64_t across = p.blur ? ceil_div(p.width / kQuad, kWarp >> bits) : ceil_div(quads, kThreads >> bits);
  const int64_t down = p.blur ? ceil_div(p.height, kWarps) : 1;
  const auto kernel = p.blur        ? styled_act_kernel<T, true, false>
                      : p.rgb.image ? styled_act_kernel<T, false, true>
                                    : styled_act_kernel<T, false, false>;
  return launch(kernel, p.batch * down * across * slices, kThreads, 0, stream,
                Job{p, Divider(slices), Divider(across), Divider(down), bits, groups});
}

}  // namespace styled

Status styled_act(const StyledActParams& params, Stream stream) {
  if (params.x.dtype == DType::kFloat32) return run<float>(params, stream);
  return params.x.dtype == DType::kFloat16 ? run<Half>(params, stream) : run<BFloat16>(params, stream);
}

}  // namespace fusedops
