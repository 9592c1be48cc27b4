// The gradient of the pass's gradient, for path length. styled_act.h has the formulas, and slices.cuh the terms.
#include "styled_act/slices.cuh"

namespace fusedops {
inline namespace styled_backward {

// One entry of the table. There are too many of them for a lane's registers, so it reads each again from L1.
struct alignas(16) Channel {
  float scale, style, bias, rgb[kMaxPlanes], pulls[kFirstPlane + kMaxPlanes];
};
static_assert(sizeof(Channel) == kTableColumns * sizeof(float));

__global__ void __launch_bounds__(kWarps* kWarp, 2) second_kernel(const Job<StyledActSecondParams> job) {
  constexpr int kFirstRepeat = kFirstPlane + kMaxPlanes;
  const StyledActSecondParams& b = job.params;
  const StyledActParams& p = b.forward;
  auto [at, slice, part, lane, is_real] = Lane(job);
  if (!is_real) return;
  const int64_t image_slice = int64_t{at.n} * b.slices + slice;
  const Channel* const table =
      reinterpret_cast<const Channel*>(b.table) + (image_slice * kTeam + lane % kTeam) * kGroup;
  const float strength = p.noise_strength ? *p.noise_strength : 1.f;
  const int planes = p.rgb.image ? p.rgb.planes : 0;

  float sums[(kFirstRepeat + kMaxPlanes) * kGroup] = {};
#pragma unroll 1
  for (int first = part * kStep; first < at.pixels; first += b.parts * kStep) {
    at.pixel = first + lane / kTeam * kQuad;
    const bool real = at.pixel < at.pixels;
    Patch x = {}, dy = {}, ddx = {};
    float noise[kQuad] = {}, d_image[kMaxPlanes][kQuad] = {}, for_image[kMaxPlanes * kQuad] = {};
    if (real && at.channel < p.channels) {
      if (p.noise.data) load_quad(p.noise.data + int64_t{at.n} * p.noise.pitch + at.pixel, noise);
#pragma unroll
      for (int k = 0; k < kMaxPlanes; ++k) {
        if (k < planes) load_quad(p.rgb.image + (int64_t{at.n} * planes + k) * at.pixels + at.pixel, d_image[k]);
      }
      load_features(p.x, at, p.channels, x);
      if (p.y.data) load_features(p.y, at, p.channels, dy);
      if (b.ddx) load_features(like(p.x, b.ddx), at, p.channels, ddx);
    }
#pragma unroll
    for (int c = 0; c < kGroup; ++c) {
      const Channel own = table[c];
#pragma unroll
      for (int q = 0; q < kQuad; ++q) {
        const float u = x[q][c] * own.scale + own.bias + noise[q] * strength;
        // As in backward.cu. A function for these three lines makes that kernel spill registers.
        const float factor = u > 0 ? p.gain : p.slope * p.gain;
        const bool passes = p.clamp < 0 || fabsf(u * factor) < p.clamp;
        const float v = passes ? u * factor : clamped(u * factor, p.clamp, p.keep_nan), m = passes ? factor : 0.f;
        const float a = m * (ddx[q][c] * own.scale + own.pulls[kScales] * x[q][c] + own.pulls[kBias] +
                             own.pulls[kStrength] * noise[q]);
        float du = dy[q][c] * own.style, e = dy[q][c] * own.pulls[kStyles];
#pragma unroll
        for (int k = 0; k < kMaxPlanes; ++k) {
          du += d_image[k][q] * own.rgb[k], e += d_image[k][q] * own.pulls[kFirstPlane + k];
          for_image[k * kQuad + q] += a * own.rgb[k] + v * own.pulls[kFirstPlane + k];
          sums[(kFirstPlane + k) * kGroup + c] += d_image[k][q] * a;
          sums[(kFirstRepeat + k) * kGroup + c] += d_image[k][q] * v;
        }
        du *= m, e *= m;
        sums[kScales * kGroup + c] += du * ddx[q][c] + e * x[q][c];
        sums[kStyles * kGroup + c] += dy[q][c] * a;
        sums[kBias * kGroup + c] += e;
        sums[kStrength * kGroup + c] += e * noise[q];
        x[q][c] = du * own.pulls[kScales] + e * own.scale;
        dy[q][c] = a * own.style + v * own.pulls[kStyles];
      }
    }
    if (real) store_features(like(p.x, b.for_x), at, x);
    if (real && p.y.data) store_features(like(p.y, b.for_dy), at, dy);
    if (!planes) continue;
    add_across(for_image, 1, kTeam);
#pragma unroll
    for (int k = 0; k < kMaxPlanes; ++k) {
      if (real && k < planes && lane % kTeam == k)
        Run<float, kQuad>::store(b.for_image + (image_slice * planes + k) * at.pixels + at.pixel,
                                 for_image + k * kQuad);
    }
  }
  store_sums(b, at, part, sums);
}

}  // namespace styled_backward

Status styled_act_second(const StyledActSecondParams& params, Stream stream) {
  return launch_on_slices(second_kernel, params, stream);
}

}  // namespace fusedops
