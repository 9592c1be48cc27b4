// The gradient of the pass between two convolutions. styled_act.h has the formulas, and slices.cuh the terms.
#include "styled_act/slices.cuh"

namespace fusedops {
inline namespace styled_backward {

// What a lane needs to know of its group of channels.
struct Channels {
  float scales[kGroup], styles[kGroup], bias[kGroup] = {}, rgb[kMaxPlanes][kGroup] = {};

  __device__ __forceinline__ Channels(const StyledActParams& p, const Place& at, int planes) {
    load_factors(p.scales, at, p.channels, scales);
    load_factors(p.styles, at, p.channels, styles);
    if (p.bias) load_group(p.bias, at.channel, p.channels, bias);
    if (!planes) return;
    float rgb_styles[kGroup];
    load_factors({p.rgb.styles, p.channels}, at, p.channels, rgb_styles);
#pragma unroll
    for (int k = 0; k < kMaxPlanes; ++k) {
      if (k < planes) load_group(p.rgb.weight + k * p.channels, at.channel, p.channels, rgb[k]);
#pragma unroll
      for (int c = 0; c < kGroup; ++c) rgb[k][c] *= rgb_styles[c] * p.rgb.gain;
    }
  }
};

template <bool kRgb>
__global__ void __launch_bounds__(kWarps* kWarp, kRgb ? 2 : 3) backward_kernel(const Job<StyledActBackwardParams> job) {
  constexpr int kPlanes = kRgb ? kMaxPlanes : 0, kRows = kFirstPlane + kPlanes;
  const StyledActBackwardParams& b = job.params;
  const StyledActParams& p = b.forward;
  auto [at, slice, part, lane, is_real] = Lane(job);
  if (!is_real) return;
  const Channels own(p, at, kRgb ? p.rgb.planes : 0);
  const float strength = p.noise_strength ? *p.noise_strength : 1.f;

  float sums[kRows * kGroup] = {};
#pragma unroll 1
  for (int first = part * kStep; first < at.pixels; first += b.parts * kStep) {
    at.pixel = first + lane / kTeam * kQuad;
    const bool real = at.pixel < at.pixels;
    Patch x = {}, dy = {};
    float noise[kQuad] = {}, d_image[kMaxPlanes][kQuad] = {}, d_noise[kQuad] = {};
    if (real && at.channel < p.channels) {
      if (p.noise.data) load_quad(p.noise.data + int64_t{at.n} * p.noise.pitch + at.pixel, noise);
#pragma unroll
      for (int k = 0; k < kPlanes; ++k) {
        if (k < p.rgb.planes)
          load_quad(p.rgb.image + (int64_t{at.n} * p.rgb.planes + k) * at.pixels + at.pixel, d_image[k]);
      }
      load_features(p.x, at, p.channels, x);
      if (p.y.data) load_features(p.y, at, p.channels, dy);
    }
#pragma unroll
    for (int i = 0; i < kQuad * kGroup; ++i) {
      const int q = i / kGroup, c = i % kGroup;
      const float u = x[q][c] * own.scales[c] + own.bias[c] + noise[q] * strength;
      const float factor = u > 0 ? p.gain : p.slope * p.gain;
      const bool passes = p.clamp < 0 || fabsf(u * factor) < p.clamp;
      const float v = passes ? u * factor : clamped(u * factor, p.clamp, p.keep_nan);
      float dv = dy[q][c] * own.styles[c];
#pragma unroll
      for (int k = 0; k < kPlanes; ++k) {
        dv += d_image[k][q] * own.rgb[k][c];
        sums[(kFirstPlane + k) * kGroup + c] += d_image[k][q] * v;
      }
      const float du = passes ? dv * factor : 0.f;
      sums[kScales * kGroup + c] += du * x[q][c];
      sums[kStyles * kGroup + c] += dy[q][c] * v;
      sums[kBias * kGroup + c] += du;
      sums[kStrength * kGroup + c] += du * noise[q];
      d_noise[q] += du * strength;
      x[q][c] = du * own.scales[c];
    }
    if (real) store_features(like(p.x, b.dx), at, x);
    if (!b.d_noise) continue;
    add_across(d_noise, 1, kTeam);
    if (real && lane % kTeam == 0)
      Run<float, kQuad>::store(b.d_noise + (int64_t{at.n} * job.slices.divisor + slice) * at.pixels + at.pixel,
                               d_noise);
  }

  store_sums(b, at, part, sums);
}

}  // namespace styled_backward

Status styled_act_backward(const StyledActBackwardParams& params, Stream stream) {
  return launch_on_slices(params.forward.rgb.image ? backward_kernel<true> : backward_kernel<false>, params, stream);
}

}  // namespace fusedops
