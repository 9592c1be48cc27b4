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

  __device__ __forceinline__ float pass_back(float gradient, float u, int c) const {
    const float t = u + bias[c], factor = t > 0 ? gain : leak;
    return clamp < 0 || fabsf(t * factor) < clamp ? gradient * factor : 0.f;
  }
};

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
    Run<T, kGroup> pixels[kInputs] = {}, saved[kColumns] = {};
#pragma unroll
    for (int j = 0; j < kInputs; ++j) {
      if (exists(j)) pixels[j].load(static_cast<const T*>(p.x) + from + j * p.channels);
    }
#pragma unroll
    for (int q = 0; kGradient && q < kColumns; ++q) {
      if (is_written(q)) saved[q].load(static_cast<const T*>(p.other) + to + q * p.channels);
    }
#pragma unroll
    for (int j = 0; j < kInputs; ++j) {
      float values[kGroup];
      pixels[j].get(values);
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
      if (kGradient) {
        float u[kGroup];
        saved[q].get(u);
#pragma unroll
        for (int c = 0; c < kGroup; ++c) sums[c] += open[0][q][c] = activation.pass_back(open[0][q][c], u[c], c);
      }
      Run<T, kGroup>::store(static_cast<T*>(p.y) + to + q * p.channels, open[0][q]);
    }
  }
  if (kGradient) Run<float, kGroup>::store(p.sums + int64_t{thread} * kGroup, sums);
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
  const auto kernel = is_sum ? sum_kernel<T> : grows ? blur_kernel<T, false> : blur_kernel<T, true>;
  return launch(kernel, ceil_div(threads, kThreads), kThreads, 0, stream,
                Job{p, Divider(groups), Divider(pairs), Divider(strips), static_cast<int>(threads)});
}

}  // namespace residual

Status residual_block(const ResidualBlockParams& params, Stream stream) {
  return params.dtype == DType::kFloat32 ? run<float>(params, stream) : run<Half>(params, stream);
}

}  // namespace fusedops
