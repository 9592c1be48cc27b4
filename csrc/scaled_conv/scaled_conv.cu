// The kernels of scaled_conv.h.
#include "scaled_conv/scaled_conv.h"

#include "common/reduce.cuh"
#include "group_norm/tiles.cuh"

namespace fusedops {
inline namespace scaled {

constexpr int kThreads = 256, kTaps = 9;
constexpr float kLeastSize = 0x1p-110f;  // A limit divided by this is still finite.

// A block takes one output, and a thread the taps of one input at a time.
__global__ void __launch_bounds__(kThreads) weights_kernel(const ScaleWeightsParams p) {
  const int output = blockIdx.x;
  const auto size_of = [&](int i) {
    return fmaxf(fabsf(p.first[i]) + (p.second ? fabsf(p.second[i]) : 0.f), kLeastSize);
  };
  const auto taps_of = [&](int i) {
    return p.w + kTaps * (p.transposed ? int64_t{i} * p.outputs + output : int64_t{output} * p.inputs + i);
  };
  float largest[1] = {kLeastSize};
  for (int i = threadIdx.x; i < p.inputs; i += blockDim.x) {
    const float size = size_of(i), *const taps = taps_of(i);
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) largest[0] = fmaxf(largest[0], fabsf(__ldg(taps + tap)) * size);
    if (output == 0) p.gains[i] = p.input_limit / size;
  }
  reduce(largest, blockDim.x, Largest{});
  if (threadIdx.x == 0) p.scales[output] = largest[0] / (p.weight_limit * p.input_limit);
  const float factor = p.weight_limit / largest[0];
  Half* const row = static_cast<Half*>(p.scaled) + int64_t{output} * kTaps * p.inputs;
  for (int i = threadIdx.x; i < p.inputs; i += blockDim.x) {
    const float size = size_of(i), *const taps = taps_of(i);
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      row[(p.transposed ? kTaps - 1 - tap : tap) * p.inputs + i] = narrow<Half>(__ldg(taps + tap) * size * factor);
    }
  }
}

// A thread's number is [n, pixel, vector of y].
struct Combination {
  CombineParams params;
  Divider vectors, pixels;
  int threads;
};

template <class Y, class X, class Residual>
__global__ void __launch_bounds__(kThreads) combine_kernel(const Combination job) {
  using Floats = Vector<float, kVector>;
  const CombineParams& p = job.params;
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  if (thread >= job.threads) return;
  int pixel = thread;
  const int channel = job.vectors.peel(pixel) * kVector;
  float y[kVector];
  if (channel < p.channels) {
    const int64_t at = pixel * p.channels + channel;
    const auto x = Vector<X, kVector>::load(p.x, at);
    const auto residual = p.residual ? Vector<Residual, kVector>::load(p.residual, at) : Vector<Residual, kVector>{};
    const Floats scale = p.scale ? Floats::load(p.scale, channel) : Floats{{1, 1, 1, 1}};
    const Floats offset = p.offset ? Floats::load(p.offset, channel) : Floats{};
    const float image_scale = p.image_scale ? p.image_scale[job.pixels.quotient(pixel)] : 1.f;
#pragma unroll
    for (int i = 0; i < kVector; ++i) y[i] = (x[i] * scale[i] * image_scale + offset[i] + residual[i]) * p.gain;
  } else {
    const Floats tail = Floats::load(p.tail, pixel * p.tail_channels + channel - p.channels);
#pragma unroll
    for (int i = 0; i < kVector; ++i) y[i] = tail[i];
  }
  Vector<Y, kVector>::store(p.y, int64_t{thread} * kVector, y);
}

struct Extent {
  float sum, largest;

  __device__ __forceinline__ Extent merged(const Extent& other) const {
    return {sum + other.sum, fmaxf(largest, other.largest)};
  }
};

struct Extents {
  using Params = ExtentsParams;
  using Sum = Extent;
  using In = Vector<float, kVector>;
  static constexpr int kCount = kVector, kBlocks = 2;
  static constexpr bool kReadsFirst = false;

  struct alignas(Sum) Channel {};

  static __device__ __forceinline__ Channel read(const Params&, int, int) { return {}; }

  static __device__ __forceinline__ void measure(const Params& p, const Walk& walk, const Channel*,
                                                 Sum (&sums)[kCount]) {
    walk.each<false>([&](int64_t at) { return In::load(p.x, at); },
                     [&](const In& x, int64_t) {
#pragma unroll
                       for (int i = 0; i < kCount; ++i)
                         sums[i] = sums[i].merged({x[i], is_finite(x[i]) ? fabsf(x[i]) : 0.f});
                     });
  }

  static __device__ __forceinline__ Sum for_group(const Params& p, int n, int c, const Channel&, Sum sum) {
    float* const own = p.extents + n * p.shape.channels + c;
    own[0] = sum.sum, own[p.shape.batch * p.shape.channels] = sum.largest;
    return sum;
  }

  static __device__ __forceinline__ void finish(const Params&, int64_t, Channel&, Sum) {}
  static __device__ __forceinline__ void apply(const Params&, const Walk&, const Channel*) {}
};

template <class Body>
Status with_half_or_float(DType dtype, Body body) {
  return dtype == DType::kFloat16 ? body(Half{}) : body(float{});
}

}  // namespace scaled

Status scale_weights(const ScaleWeightsParams& params, Stream stream) {
  const int threads = lesser(round_up(params.inputs, kWarp), kThreads);
  return launch(weights_kernel, params.outputs, threads, kReduceBytes<float, 1>, stream, params);
}

Status combine(const CombineParams& p, Stream stream) {
  const int64_t vectors = (p.channels + p.tail_channels) / kVector, threads = p.batch * p.pixels * vectors;
  if (threads > INT32_MAX - kThreads) return kTooLarge;
  const Combination job = {p, Divider(vectors), Divider(p.pixels), static_cast<int>(threads)};
  return with_half_or_float(p.y_dtype, [&](auto y) {
    return with_half_or_float(p.x_dtype, [&](auto x) {
      return with_half_or_float(p.residual_dtype, [&](auto residual) {
        const auto kernel = combine_kernel<decltype(y), decltype(x), decltype(residual)>;
        return launch(kernel, ceil_div(threads, kThreads), kThreads, 0, stream, job);
      });
    });
  });
}

Status extents(const ExtentsParams& p, Stream stream) {
  return run_pass<Extents>(p, p.shape, tiling_for(p.shape), p.workspace, false, stream);
}

}  // namespace fusedops
