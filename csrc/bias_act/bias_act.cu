// The kernels of bias_act: y = clip(gain * f(x + bias)), or a derivative of it, and optionally each channel's sum of y.
// rules.cuh has the arithmetic for one element.
//
// The tensors are dense, and are seen as [outer, channels, step]. A plane is the `step` elements that share a bias; in
// channels-last, step is 1. A pack is the 16 bytes that a thread moves in one access. There are three kernels:
// - long planes: each warp takes a piece of one plane, so its bias is one number.
// - short planes: the biases repeat with a period of channels * step elements. Each thread keeps to one position
//   in that period, so it loads its biases once.
// - small tensors, which cannot fill the GPU and are bound by latency: each thread takes just two elements.
// Partial sums go to a workspace, and a second kernel adds them in a fixed order, so the result repeats bit for bit.
#include "bias_act/bias_act.h"

#include "bias_act/rules.cuh"
#include "common/reduce.cuh"

namespace fusedops {
inline namespace bias_act_kernels {

constexpr int kThreads = 256;
// Packs that a thread loads from each tensor before it uses the first.
constexpr int kInFlight = 2;
// Enough blocks to fill any GPU several times over, and few enough that adding up their sums costs little.
constexpr int kMaxSummingBlocks = 2048;
// For each multiprocessor: what small_kernel covers in one wave of 1,536 threads.
constexpr int64_t kSmallElements = 3072;

// How the work is divided. Partial sums are laid out as [sum_rows, channels, sum_columns].
struct Layout {
  bool long_planes;
  int64_t blocks, sum_rows, sum_columns;
  Divider step;  // Small tensors, with `channels`.
  // Long planes.
  Divider pieces, channels;
  int64_t warps;
  // Short planes: a block covers `lanes` packs of the period, `periods_at_once` times, and moves on `passes` times.
  Divider lanes, blocks_per_period;
  int64_t period, passes;
  int periods_at_once;
};

Layout small_layout(const BiasActShape& shape) {
  Layout layout = {};
  layout.blocks = ceil_div(shape.count, kInFlight * kThreads);
  layout.step = Divider(shape.step);
  layout.channels = Divider(shape.channels);
  return layout;
}

Layout plan_layout(const BiasActShape& shape, int per_pack, bool summing) {
  Layout layout = {};
  layout.long_planes = shape.step >= kWarp * per_pack;
  if (layout.long_planes) {
    layout.sum_rows = shape.count / (shape.channels * shape.step);
    layout.sum_columns = ceil_div(shape.step / per_pack, kWarp * kInFlight);
    layout.pieces = Divider(layout.sum_columns);
    layout.channels = Divider(shape.channels);
    layout.warps = shape.count / shape.step * layout.sum_columns;
    layout.blocks = ceil_div(layout.warps, kThreads / kWarp);
    return layout;
  }
  layout.period = shape.channels * shape.step;
  while (layout.period % per_pack) layout.period *= 2;
  const int64_t packs = layout.period / per_pack, periods = ceil_div(shape.count, layout.period);
  // Narrow blocks leave fewer partial sums; they widen only when there are too few periods to occupy their threads.
  const int lanes = even_part(packs, greater<int64_t>(kWarp, kThreads / ceil_div(periods, kInFlight)));
  const int64_t across = ceil_div(packs, lanes);
  layout.lanes = Divider(lanes);
  layout.blocks_per_period = Divider(across);
  layout.periods_at_once = kThreads / lanes;
  const int64_t all_passes = ceil_div(periods, layout.periods_at_once * kInFlight);
  // At least two passes, to repay loading the biases. At most 32, or rounding would build up in a thread's running
  // sums.
  layout.passes = summing ? ceil_div(all_passes * across, kMaxSummingBlocks) : 0;
  layout.passes = lesser<int64_t>(greater<int64_t>(layout.passes, 2), 32);
  const int64_t down = ceil_div(all_passes, layout.passes);
  layout.blocks = across * down;
  layout.sum_rows = down * (layout.period / (shape.channels * shape.step));
  layout.sum_columns = shape.step;
  return layout;
}

template <class T, class Rule>
struct Job {
  T* y;
  const T* input[3];  // x, ref, dy
  const void* bias;
  Real<T>* partial_sums;
  bool bias_is_float32, inputs_aligned;
  BiasActShape shape;
  Layout layout;
  Rule rule;

  static constexpr int kCount = kPerPack<T>;

  // Only derivatives are summed, so forward kernels are compiled without the additions.
  __device__ __forceinline__ bool wants_sums() const { return Rule::kInputs > 1 && partial_sums; }

  __device__ __forceinline__ Real<T> bias_of(int64_t channel) const {
    return bias ? load_parameter<T>(bias, bias_is_float32, channel) : Real<T>(0);
  }

  __device__ __forceinline__ Real<T> apply_element(int64_t at, Real<T> offset) const {
    const Real<T> ref = Rule::kInputs > 1 && input[1] ? widen(input[1][at]) : Real<T>(0);
    const Real<T> dy = Rule::kInputs > 2 && input[2] ? widen(input[2][at]) : Real<T>(1);
    const Real<T> result = rule(widen(input[0][at]), ref, dy, offset);
    y[at] = narrow<T>(result);
    return result;
  }

  // Handles the kInFlight packs at first, first + stride, ... that start before `end`. All three count whole packs.
  __device__ __forceinline__ void apply_packs(int64_t first, int64_t stride, int64_t end,
                                              const Real<T> (&offsets)[kCount], Real<T> (&sums)[kCount]) const {
    Pack loaded[3][kInFlight] = {};
    const auto load_all = [&](auto load) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
#pragma unroll
        for (int t = 0; t < Rule::kInputs; ++t) {
          if (first + i * stride < end && (t == 0 || input[t])) {
            loaded[t][i] = load(input[t] + (first + i * stride) * kCount);
          }
        }
      }
    };
    if (inputs_aligned) {
      load_all([](const T* from) { return load_read_only(reinterpret_cast<const Pack*>(from)); });
    } else {
      load_all([](const T* from) { return gather(from); });
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * stride >= end) break;
      Real<T> value[3][kCount];
#pragma unroll
      for (int t = 0; t < 3; ++t) unpack<T>(loaded[t][i], value[t]);
#pragma unroll
      for (int e = 0; e < kCount; ++e) {
        value[0][e] = rule(value[0][e], value[1][e], input[2] ? value[2][e] : Real<T>(1), offsets[e]);
        sums[e] += value[0][e];
      }
      reinterpret_cast<Pack*>(y)[first + i * stride] = pack<T>(value[0]);
    }
  }
};

template <class T, class Rule>
__global__ void __launch_bounds__(kThreads) small_kernel(const Job<T, Rule> job) {
  const int first = blockIdx.x * (kInFlight * kThreads) + threadIdx.x, count = static_cast<int>(job.shape.count);
  T loaded[kInFlight][3] = {}, bias[kInFlight] = {};
  float wide_bias[kInFlight] = {};
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const int at = lesser(first + i * kThreads, count - 1);
#pragma unroll
    for (int t = 0; t < Rule::kInputs; ++t) {
      if (t == 0 || job.input[t]) loaded[i][t] = job.input[t][at];
    }
    int plane = job.layout.step.quotient(at);
    const int channel = job.layout.channels.peel(plane);
    // bias_of would convert each bias at once, and so wait for its load before starting the next.
    if (job.bias && job.bias_is_float32) wide_bias[i] = static_cast<const float*>(job.bias)[channel];
    if (job.bias && !job.bias_is_float32) bias[i] = static_cast<const T*>(job.bias)[channel];
  }
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    const Real<T> result =
        job.rule(widen(loaded[i][0]), widen(loaded[i][1]), job.input[2] ? widen(loaded[i][2]) : Real<T>(1),
                 job.bias_is_float32 ? wide_bias[i] : widen(bias[i]));
    if (first + i * kThreads < count) job.y[first + i * kThreads] = narrow<T>(result);
  }
}

template <class T, class Rule>
__global__ void __launch_bounds__(kThreads) long_planes_kernel(const Job<T, Rule> job) {
  constexpr int kCount = kPerPack<T>;
  const int warp = blockIdx.x * (kThreads / kWarp) + threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
  if (warp >= job.layout.warps) return;
  int plane = warp;
  const int piece = job.layout.pieces.peel(plane);
  const uint64_t begin = plane * job.shape.step, end = begin + job.shape.step;
  const int64_t first_pack = ceil_div(begin, kCount), end_pack = end / kCount;

  const Real<T> bias = job.bias_of(job.layout.channels.peel(plane));
  Real<T> offsets[kCount], sums[kCount] = {};
#pragma unroll
  for (int e = 0; e < kCount; ++e) offsets[e] = bias;
  job.apply_packs(first_pack + int64_t{piece} * (kWarp * kInFlight) + lane, kWarp, end_pack, offsets, sums);

  // A plane that is not whole packs shares a pack with each neighbour. Its first warp takes its elements of those
  // singly.
  if (piece == 0) {
    const int64_t head = first_pack * kCount - begin;
    const uint64_t at = lane < head ? begin + lane : end_pack * kCount + (lane - head);
    if (at < end) sums[0] += job.apply_element(at, bias);
  }

  if (!job.wants_sums()) return;
  Real<T> total[1] = {sums[0]};
#pragma unroll
  for (int e = 1; e < kCount; ++e) total[0] += sums[e];
  reduce_warp(total);
  if (lane == 0) job.partial_sums[warp] = total[0];
}

template <class T, class Rule>
__global__ void __launch_bounds__(kThreads) short_planes_kernel(const Job<T, Rule> job) {
  constexpr int kCount = kPerPack<T>;
  const Layout& layout = job.layout;
  int band = blockIdx.x, row = threadIdx.x;
  const int64_t block_column = int64_t{layout.blocks_per_period.peel(band)} * layout.lanes.divisor;
  const int64_t column = block_column + layout.lanes.peel(row), period_packs = uint64_t(layout.period) / kCount;

  Real<T> sums[kCount] = {};
  if (row < layout.periods_at_once && column < period_packs) {
    Real<T> offsets[kCount];
    int64_t channel = column * kCount / job.shape.step;
    int within = static_cast<int>(column * kCount - channel * job.shape.step);
    channel %= job.shape.channels;
#pragma unroll
    for (int e = 0; e < kCount; ++e) {
      offsets[e] = job.bias_of(channel);
      if (++within < job.shape.step) continue;
      within = 0;
      if (++channel == job.shape.channels) channel = 0;
    }

    const int64_t stride = layout.periods_at_once * period_packs, band_packs = layout.passes * kInFlight * stride;
    const int64_t first = band * band_packs + row * period_packs + column;
    const int64_t whole_packs = uint64_t(job.shape.count) / kCount, band_end = (band + 1) * band_packs;
#pragma unroll 1
    for (int64_t at = first; at < lesser(band_end, whole_packs); at += kInFlight * stride) {
      job.apply_packs(at, stride, whole_packs, offsets, sums);
    }

    // The tensor may end in a partial pack. The thread whose turn that pack would have been takes its elements.
    const int loose = static_cast<int>(job.shape.count - whole_packs * kCount);
    if (loose && whole_packs >= first && whole_packs < band_end && (whole_packs - first) % stride == 0) {
#pragma unroll
      for (int e = 0; e < kCount - 1; ++e) {
        if (e < loose) sums[e] += job.apply_element(whole_packs * kCount + e, offsets[e]);
      }
    }
  }

  if (!job.wants_sums()) return;
  Real<T>* const shared = reinterpret_cast<Real<T>*>(shared_memory());
#pragma unroll
  for (int e = 0; e < kCount; ++e) shared[threadIdx.x * kCount + e] = sums[e];
  __syncthreads();
  const int width = layout.lanes.divisor * kCount;
  for (int i = threadIdx.x; i < width && block_column * kCount + i < layout.period; i += kThreads) {
    Real<T> total = 0;
    for (int r = 0; r < layout.periods_at_once; ++r) total += shared[r * width + i];
    job.partial_sums[band * layout.period + block_column * kCount + i] = total;
  }
}

template <class T>
struct SumJob {
  void* sums;
  const Real<T>* partial_sums;
  bool sums_are_float32;
  int64_t channels;
  Divider columns;
  int terms, lanes;  // Partial sums of one channel, and the threads (a power of two) that share them.
};

constexpr int kSumThreads = 1024;

template <class T>
__global__ void __launch_bounds__(kSumThreads) finish_sums_kernel(const SumJob<T> job) {
  const int lane = threadIdx.x % job.lanes;
  const int64_t channel = int64_t{blockIdx.x} * (blockDim.x / job.lanes) + threadIdx.x / job.lanes;
  Real<T> total = 0;
  if (channel < job.channels) {
#pragma unroll 4
    for (int term = lane; term < job.terms; term += job.lanes) {
      int row = term;
      const int column = job.columns.peel(row);
      total += job.partial_sums[(row * job.channels + channel) * job.columns.divisor + column];
    }
  }
  Real<T>* const shared = reinterpret_cast<Real<T>*>(shared_memory()) + threadIdx.x;
  for (int half = job.lanes / 2; half; half /= 2) {
    if (lane >= half && lane < 2 * half) *shared = total;
    __syncthreads();
    if (lane < half) total += shared[half];
  }
  if (lane || channel >= job.channels) return;
  if (job.sums_are_float32) {
    static_cast<float*>(job.sums)[channel] = static_cast<float>(total);
  } else {
    static_cast<T*>(job.sums)[channel] = narrow<T>(total);
  }
}

template <class T>
Status finish_sums(const BiasActParams& params, const Layout& layout, Stream stream) {
  SumJob<T> job = {params.sums,
                   static_cast<const Real<T>*>(params.workspace),
                   params.sums_are_float32,
                   params.shape.channels,
                   Divider(layout.sum_columns),
                   static_cast<int>(layout.sum_rows * layout.sum_columns),
                   1};
  while (job.lanes < kSumThreads && job.lanes * 4 < job.terms) job.lanes *= 2;
  const int threads = greater(job.lanes, kThreads);
  return launch(finish_sums_kernel<T>, ceil_div(job.channels, threads / job.lanes), threads, threads * sizeof(Real<T>),
                stream, job);
}

template <class T, class Rule>
Status run(const BiasActParams& params, Stream stream) {
  const bool tiny = !params.sums && params.shape.count <= kSmallElements * params.processors;
  const Layout layout =
      tiny ? small_layout(params.shape) : plan_layout(params.shape, kPerPack<T>, params.sums != nullptr);
  if (layout.warps > INT32_MAX - kThreads) return kTooLarge;
  const Job<T, Rule> job = {
      static_cast<T*>(params.y),
      {static_cast<const T*>(params.x), static_cast<const T*>(params.ref), static_cast<const T*>(params.dy)},
      params.bias,
      params.sums ? static_cast<Real<T>*>(params.workspace) : nullptr,
      params.bias_is_float32,
      is_pack_aligned(params.x) && is_pack_aligned(params.ref) && is_pack_aligned(params.dy),
      params.shape,
      layout,
      Rule(params.formula)};
  const size_t shared = params.sums && !layout.long_planes ? kThreads * kPerPack<T> * sizeof(Real<T>) : 0;
  const auto kernel = tiny                 ? small_kernel<T, Rule>
                      : layout.long_planes ? long_planes_kernel<T, Rule>
                                           : short_planes_kernel<T, Rule>;
  const Status status = launch(kernel, layout.blocks, kThreads, shared, stream, job);
  return status || !params.sums ? status : finish_sums<T>(params, layout, stream);
}

}  // namespace bias_act_kernels

int64_t bias_act_workspace_bytes(const BiasActShape& shape) {
  int64_t bytes = 0;
  with_dtype(shape.dtype, [&](auto element) -> Status {
    using T = decltype(element);
    const Layout layout = plan_layout(shape, kPerPack<T>, true);
    bytes = layout.sum_rows * shape.channels * layout.sum_columns * sizeof(Real<T>);
    return nullptr;
  });
  return bytes;
}

Status bias_act(const BiasActParams& params, Stream stream) {
  if (!is_pack_aligned(params.y)) return "the output must be aligned to 16 bytes";
  const BiasActFormula& formula = params.formula;
  return with_dtype(params.shape.dtype, [&](auto element) {
    using T = decltype(element);
    using R = Real<T>;
    const bool piecewise = is_piecewise_linear(formula);
    if (formula.order == 0) {
      return piecewise ? run<T, PiecewiseForward<R>>(params, stream) : run<T, AnyForward<R>>(params, stream);
    }
    if (piecewise && formula.order == 1 && formula.ref_is_output && !params.dy) {
      return run<T, PiecewiseGradient<R>>(params, stream);
    }
    return run<T, AnyDerivative<R>>(params, stream);
  });
}

}  // namespace fusedops
