// The kernels of a discriminator's residual block. residual_block.h has the formulas and the layout.
//
// A group is eight neighbouring channels. In a blur, a thread moves one group of two columns down a strip of rows. Each
// input row adds to the four output rows that it reaches, so a thread reads and activates the row only once.
#include "residual_block/residual_block.h"

#include "common/integer.cuh"
#include "styled_act/patch.cuh"

namespace fusedops {
inline namespace residual {

constexpr int kThreads = 128, kTaps = 4, kColumns = 2, kInputs = kColumns + kTaps - 1;

// A thread's number is [n, strip, pair of columns, group].
struct Job {
  ResidualBlockParams params;
  Divider groups, pairs, strips;
  int threads;
};

struct Activation {
  float bias[kGroup] = {}, gain, leak, clamp;

  __device__ __forceinline__ Activation(const ResidualBlockParams& p, int channel)
      : gain(p.gain), leak(p.slope * p.gain), clamp(p.clamp) {
    if (p.bias) load_group(p.bias, channel, p.channels, bias);
  }

  __device__ __forceinline__ float apply(float u, int c) const {
    const float t = u + bias[c], v = t * (t > 0 ? gain : leak);
    return clamp < 0 ? v : clamped(v, clamp, false);
  }

  __device__ __forceinline__ uint16_t signs_of(const float (&u)[kGroup]) const {
    uint32_t signs = 0;
#pragma unroll
    for (int c = 0; c < kGroup; ++c) {
      const float t = u[c] + bias[c], v = t * (t > 0 ? gain : leak);
      if (t > 0) signs |= 1u << c;
      if (!(fabsf(v) < clamp)) signs |= 1u << (kGroup + c);
    }
    return static_cast<uint16_t>(signs);
  }

  // It also adds the results to `sums`.
  __device__ __forceinline__ void pass_back(float (&gradients)[kGroup], uint32_t signs, float (&sums)[kGroup]) const {
    const uint32_t clamped_ones = clamp < 0 ? 0 : signs >> kGroup;
#pragma unroll
    for (int c = 0; c < kGroup; ++c) {
      gradients[c] = clamped_ones & 1u << c ? 0.f : gradients[c] * (signs & 1u << c ? gain : leak);
      sums[c] += gradients[c];
    }
  }
};

// For an element's place in u.
__device__ __forceinline__ uint16_t& signs_at(const ResidualBlockParams& p, int64_t at) { return p.signs[at >> 3]; }

template <class T, bool kGradient>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 2 ? 3 : 2) blur_kernel(const Job job) {
  const ResidualBlockParams& p = job.params;
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  if (thread >= job.threads) return;
  int n = thread;
  const int channel = job.groups.peel(n) * kGroup, left = job.pairs.peel(n) * kColumns;
  const int top = job.strips.peel(n) * p.rows;
  constexpr int kPad = kGradient ? 1 : 2;
  const int in_height = p.height + kGradient, in_width = p.width + kGradient;
  const int height = p.height + !kGradient, width = p.width + !kGradient, end = lesser(top + p.rows, height);
  const Activation activation(p, channel);
  float taps[kTaps * kTaps];
#pragma unroll
  for (int i = 0; i < kTaps * kTaps; ++i) taps[i] = __ldg(p.blur + (kGradient ? i : kTaps * kTaps - 1 - i));

  // After the input row that is the last to reach output `row`, open[k] holds the sums so far of output row + k.
  float open[kTaps][kColumns][kGroup] = {}, sums[kGroup] = {};
#pragma unroll 1
  for (int row = top - (kTaps - 1); row < end; ++row) {
    const int input = row + kTaps - 1 - kPad;
    const int64_t from = ((int64_t{n} * in_height + input) * in_width + left - kPad) * p.channels + channel;
    const int64_t to = ((int64_t{n} * height + row) * width + left) * p.channels + channel;
    const auto exists = [&](int j) {
      return unsigned(input) < unsigned(in_height) && unsigned(left - kPad + j) < unsigned(in_width);
    };
    const auto is_written = [&](int q) { return row >= top && left + q < width; };
    Run<T, kGroup> pixels[kInputs] = {};
    uint32_t signs[kColumns] = {};
#pragma unroll
    for (int j = 0; j < kInputs; ++j) {
      if (exists(j)) pixels[j].load(static_cast<const T*>(p.x) + from + j * p.channels);
    }
#pragma unroll
    for (int q = 0; kGradient && q < kColumns; ++q) {
      if (is_written(q)) signs[q] = signs_at(p, to + q * p.channels);
    }
#pragma unroll
    for (int j = 0; j < kInputs; ++j) {
      float values[kGroup];
      pixels[j].get(values);
      const bool is_own = j >= kPad && j < kPad + kColumns && input >= top && input < end;
      if (!kGradient && is_own && exists(j) && p.signs)
        signs_at(p, from + j * p.channels) = activation.signs_of(values);
#pragma unroll
      for (int c = 0; c < kGroup; ++c) {
        const float value = kGradient || !exists(j) ? values[c] : activation.apply(values[c], c);
#pragma unroll
        for (int i = 0; i < kTaps * kColumns; ++i) {
          const int k = i / kColumns, q = i % kColumns, tap = j - q;
          if (tap < 0 || tap >= kTaps) continue;
          // The first tap also moves the sums up by a row.
          const float before = tap ? open[k][q][c] : k + 1 < kTaps ? open[lesser(k + 1, kTaps - 1)][q][c] : 0.f;
          open[k][q][c] = before + taps[(kTaps - 1 - k) * kTaps + tap] * value;
        }
      }
    }
#pragma unroll
    for (int q = 0; q < kColumns; ++q) {
      if (!is_written(q)) continue;
      if (kGradient) activation.pass_back(open[0][q], signs[q], sums);
      Run<T, kGroup>::store(static_cast<T*>(p.y) + to + q * p.channels, open[0][q]);
    }
  }
  if (kGradient && p.sums) Run<float, kGroup>::store(p.sums + int64_t{thread} * kGroup, sums);
}

// Its threads are those of a blur, so that each sums a strip.
template <class T>
__global__ void __launch_bounds__(kThreads) gradient_kernel(const Job job) {
  constexpr int kRows = sizeof(T) == 2 ? 2 : 1, kAhead = kRows * kColumns;  // 64 bytes are on their way at once.
  const ResidualBlockParams& p = job.params;
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  if (thread >= job.threads) return;
  int n = thread;
  const int channel = job.groups.peel(n) * kGroup, left = job.pairs.peel(n) * kColumns;
  const int top = job.strips.peel(n) * p.rows, end = lesser(top + p.rows, p.height);
  const Activation activation(p, channel);
  float sums[kGroup] = {};
#pragma unroll 1
  for (int row = top; row < end; row += kRows) {
    const int64_t first = ((int64_t{n} * p.height + row) * p.width + left) * p.channels + channel;
    const auto exists = [&](int i) { return row + i / kColumns < end && left + i % kColumns < p.width; };
    const auto place = [&](int i) { return first + (int64_t{p.width} * (i / kColumns) + i % kColumns) * p.channels; };
    Run<T, kGroup> pixels[kAhead] = {};
    uint32_t signs[kAhead] = {};
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (exists(i)) pixels[i].load(static_cast<const T*>(p.x) + place(i)), signs[i] = signs_at(p, place(i));
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (!exists(i)) continue;
      float gradients[kGroup];
      pixels[i].get(gradients);
      activation.pass_back(gradients, signs[i], sums);
      Run<T, kGroup>::store(static_cast<T*>(p.y) + place(i), gradients);
    }
  }
  if (p.sums) Run<float, kGroup>::store(p.sums + int64_t{thread} * kGroup, sums);
}

// A thread takes one group of one pixel.
template <class T>
__global__ void __launch_bounds__(kThreads) sum_kernel(const Job job) {
  const ResidualBlockParams& p = job.params;
  int thread = blockIdx.x * kThreads + threadIdx.x;
  if (thread >= job.threads) return;
  const int64_t at = int64_t{thread} * kGroup;
  Run<T, kGroup> x, other;
  x.load(static_cast<const T*>(p.x) + at), other.load(static_cast<const T*>(p.other) + at);
  const Activation activation(p, job.groups.peel(thread) * kGroup);
  float u[kGroup], y[kGroup];
  x.get(u), other.get(y);
  if (p.signs) signs_at(p, at) = activation.signs_of(u);
#pragma unroll
  for (int c = 0; c < kGroup; ++c) y[c] += activation.apply(u[c], c);
  Run<T, kGroup>::store(static_cast<T*>(p.y) + at, y);
}

template <class T>
Status run(const ResidualBlockParams& p, Stream stream) {
  const bool is_sum = p.pass == BlockPass::kSum, grows = p.pass == BlockPass::kBlur;
  const int64_t groups = p.channels / kGroup, pairs = is_sum ? p.width : ceil_div(p.width + grows, kColumns);
  const int64_t strips = is_sum ? p.height : ceil_div(p.height + grows, p.rows);
  const int64_t threads = p.batch * strips * pairs * groups;
  if (threads > INT32_MAX - kThreads) return kTooLarge;
  void (*const kernels[])(Job) = {blur_kernel<T, false>, blur_kernel<T, true>, sum_kernel<T>, gradient_kernel<T>};
  return launch(kernels[static_cast<int>(p.pass)], ceil_div(threads, kThreads), kThreads, 0, stream,
                Job{p, Divider(groups), Divider(pairs), Divider(strips), static_cast<int>(threads)});
}

}  // namespace residual

Status residual_block(const ResidualBlockParams& params, Stream stream) {
  return params.dtype == DType::kFloat32 ? run<float>(params, stream) : run<Half>(params, stream);
}

}  // namespace fusedops
