// upfirdn2d straight from global memory, through the cache, for images of any strides.
//   y[i, j] = gain * sum over (a, c) of K[a, c] * Z[i * down + a - pad_y, j * down + c - pad_x]
// K is the filter, and Z is x with zeros inserted; upfirdn2d.h has the details.
//
// A band is the few outputs of one column that a thread makes. Neighbouring threads follow the output's order in
// memory. No shared memory has to be filled first, so these kernels suit odd layouts and the smallest images.
#include "common/tile.cuh"
#include "upfirdn2d/routes.h"
#include "upfirdn2d/tuned.cuh"

namespace fusedops {
inline namespace direct {

constexpr int kThreads = 128, kRows = 4, kMaxStagedTaps = 1024;
constexpr int64_t kFewThreads = 512;  // For each multiprocessor.

template <class T>
struct Job {
  Planes<T> y, x;
  Taps<T> taps;
  // A thread's index is [n, outer channel, band, column, inner channel], where one kind of channel has the size 1.
  Divider inner, columns, bands, outer;
  int64_t threads;
  Divider up_x, up_y;
  int down_x, down_y, pad_x, pad_y, phase_y, first_y;
};

template <class T>
struct Place {
  int column, band;
  const T* from;
  T* to;
  bool real;

  __device__ __forceinline__ explicit Place(const Job<T>& job) {
    const int64_t own = int64_t{blockIdx.x} * kThreads + threadIdx.x;
    real = own < job.threads;
    const auto locate = [&](auto index, auto peel) {
      int channel = peel(job.inner, index);
      column = peel(job.columns, index), band = peel(job.bands, index), channel += peel(job.outer, index);
      from = job.x.plane(static_cast<int>(index), channel), to = job.y.plane(static_cast<int>(index), channel);
    };
    if (job.threads <= INT32_MAX) {
      locate(real ? static_cast<int>(own) : 0, [](const Divider& by, int& index) { return by.peel(index); });
    } else {
      locate(real ? own : 0, [](const Divider& by, int64_t& index) {
        const int rest = static_cast<int>(index % by.divisor);
        index /= by.divisor;
        return rest;
      });
    }
  }
};

// For filters up to 4 x 4. A band is four neighbouring rows, which share most of their inputs.
template <class T, class A>
__global__ void __launch_bounds__(kThreads) small_filter_kernel(const Job<T> job) {
  constexpr int kReach = 4 / A::kUp, kInputs = A::inputs(kRows);
  const Place<T> at(job);
  const int position = at.column * A::kDown - job.pad_x, left = (position + A::kUp - 1) >> (A::kUp / 2);
  const int top = job.first_y + A::advance(at.band * kRows);
  const T* line = at.from + (top * job.x.stride.h + left * job.x.stride.w);
  uint32_t loaded[kInputs][kReach] = {};  // As bits: converting would wait for the load.
#pragma unroll
  for (int i = 0; i < kInputs; ++i, line += job.x.stride.h) {
#pragma unroll
    for (int k = 0; k < kReach; ++k) {
      const bool inside = (unsigned(top + i) < unsigned(job.x.height)) & (unsigned(left + k) < unsigned(job.x.width));
      const T* const from = line + k * job.x.stride.w;
      if constexpr (sizeof(T) == 2) {
        loaded[i][k] = load_if(inside, reinterpret_cast<const uint16_t*>(from));
      } else if (inside) {
        loaded[i][k] = __float_as_uint(*from);
      }
    }
  }
  const float own = job.taps.gain * job.taps.at(threadIdx.x % 16 / 4, threadIdx.x % 4);
  float weights[4 * kReach], out[kRows][1] = {};
#pragma unroll
  for (int i = 0; i < 4 * kReach; ++i) weights[i] = __shfl_sync(kAllLanes, own, (i + left) * A::kUp - position);
#pragma unroll
  for (int i = 0; i < kInputs; ++i) {
    float in[kReach + 1];  // Unpacking a 16-bit value also writes the next, which is spare.
#pragma unroll
    for (int k = 0; k < kReach; ++k) Codec<T>::unpack(loaded[i] + k, in + k);
    add_row<Axis<1, 1, kReach>, A>(out, i, in, weights);
  }
  const int row = at.band * kRows - job.phase_y;
  T* to = at.to + (row * job.y.stride.h + at.column * job.y.stride.w);
#pragma unroll
  for (int i = 0; i < kRows; ++i, to += job.y.stride.h) {
    if (at.real && unsigned(row + i) < unsigned(job.y.height)) *to = narrow<T>(out[i][0]);
  }
}

// Neighbouring channels of one pixel, which move in one access. As words: splitting them would wait for the load.
template <class T, int kChannels>
struct Pixel {
  static constexpr int kWords = kChannels * sizeof(T) / 4;
  Words<kWords> bits;

  __device__ __forceinline__ void get(Real<T>* values) const { unpack<T>(bits, values); }
  __device__ __forceinline__ void set(const Real<T>* values) { bits = pack<T, kWords>(values); }
};

template <class T>
struct Pixel<T, 1> {
  T value;

  __device__ __forceinline__ void get(Real<T>* values) const { *values = widen(value); }
  __device__ __forceinline__ void set(const Real<T>* values) { value = narrow<T>(*values); }
};

// A band's kBand rows are `up` apart, so they use the same taps. `job` counts each kChannels neighbouring channels as
// one. The launch bounds name a number of blocks, because without one ptxas saves registers by waiting for each load in
// turn.
template <class T, int kChannels, int kBand, bool kStaged>
__global__ void __launch_bounds__(kThreads, kChannels > 1 && kBand > 1 ? 4 : 8) any_filter_kernel(const Job<T> job) {
  const int taps_x = job.taps.filter.width, taps_y = job.taps.filter.height, up_x = job.up_x.divisor,
            up_y = job.up_y.divisor;
  Real<T>* const weights = reinterpret_cast<Real<T>*>(shared_memory());
  for (int i = threadIdx.x; kStaged && i < taps_x * taps_y; i += kThreads)
    weights[i] = job.taps.at(i / taps_x, i % taps_x);
  const Place<T> at(job);
  __syncthreads();
  const int row = job.up_y.quotient(at.band) * up_y * (kBand - 1) + at.band;
  if (!at.real || row >= job.y.height) return;

  // The first input column on the image, and the first input row that is on it for the band's last row.
  const int start_x = at.column * job.down_x - job.pad_x, start_y = row * job.down_y - job.pad_y,
            above = (kBand - 1) * job.down_y;
  const int left = job.up_x.quotient(greater(start_x, 0) + up_x - 1);
  const int top = job.up_y.quotient(greater(start_y + above * up_y, 0) + up_y - 1) - above;
  const int first_x = left * up_x - start_x, first_y = top * up_y - start_y;
  const auto reach = [](const Divider& up, int first, int end) {
    return end <= first ? 0 : up.quotient(end - 1 - first) + 1;
  };
  const int columns = reach(job.up_x, first_x, lesser(taps_x, job.x.width * up_x - start_x));
  const int rows = reach(job.up_y, first_y, lesser(taps_y, job.x.height * up_y - start_y));

  // The filter's longer axis is the inner loop, which loads for kSteps taps before it uses the first.
  constexpr int kSteps = kChannels > 1 ? 4 : 2;
  const int tall = taps_y > taps_x, lines = tall ? columns : rows, steps = tall ? rows : columns;
  const int64_t step = tall ? job.x.stride.h : job.x.stride.w, apart = job.down_y * job.x.stride.h;
  const int weight_step = tall ? up_y * taps_x : up_x;
  const bool inside = top >= 0 && top + rows + above <= job.x.height;
  const T* corner = at.from + (top * job.x.stride.h + left * job.x.stride.w);
  Real<T> sums[kBand][kChannels] = {};
#pragma unroll 1
  for (int line = 0; line < lines; ++line, corner += tall ? job.x.stride.w : job.x.stride.h) {
    const T* from = corner;
    int tap = first_y * taps_x + first_x + line * (tall ? up_x : up_y * taps_x);
    const auto add = [&](int done, bool checked) {
      Pixel<T, kChannels> in[kSteps][kBand] = {};
#pragma unroll
      for (int k = 0; k < kSteps; ++k, from += step) {
        const unsigned height = done + k < steps ? job.x.height : 0;
#pragma unroll
        for (int i = 0; i < kBand; ++i) {
          if (!checked || unsigned(top + (tall ? done + k : line) + i * job.down_y) < height)
            in[k][i] = *reinterpret_cast<const Pixel<T, kChannels>*>(from + i * apart);
        }
      }
#pragma unroll
      for (int k = 0; k < kSteps; ++k, tap += weight_step) {
        const Real<T> weight = checked && done + k >= steps ? 0
                               : kStaged                    ? weights[tap]
                                                            : job.taps.at(tap / taps_x, tap % taps_x);
#pragma unroll
        for (int i = 0; i < kBand; ++i) {
          Real<T> values[kChannels];
          in[k][i].get(values);
#pragma unroll
          for (int c = 0; c < kChannels; ++c) sums[i][c] += weight * values[c];
        }
      }
    };
    int done = 0;
#pragma unroll 1
    for (; inside && done + kSteps <= steps; done += kSteps) add(done, false);
#pragma unroll 1
    for (; done < steps; done += kSteps) add(done, true);
  }
  T* to = at.to + (row * job.y.stride.h + at.column * job.y.stride.w);
#pragma unroll
  for (int i = 0; i < kBand; ++i, to += up_y * job.y.stride.h) {
#pragma unroll
    for (Real<T>& sum : sums[i]) sum *= job.taps.gain;
    Pixel<T, kChannels> out;
    out.set(sums[i]);
    if (row + i * up_y < job.y.height) *reinterpret_cast<Pixel<T, kChannels>*>(to) = out;
  }
}

template <class T>
Status run(void (*kernel)(Job<T>), const Upfirdn2dParams& p, int64_t bands, int phase_y, int first_y,
           size_t shared_bytes, Stream stream) {
  const Dims& size = p.y.size;
  const int64_t inner = p.y.stride.c < p.y.stride.w ? size.c : 1;
  const Job<T> job = {Planes<T>(p.y),
                      Planes<T>(p.x),
                      Taps<T>(p.filter, p.flip, p.gain),
                      Divider(inner),
                      Divider(size.w),
                      Divider(bands),
                      Divider(size.c / inner),
                      size.n * size.c * size.w * bands,
                      Divider(p.up_x),
                      Divider(p.up_y),
                      p.down_x,
                      p.down_y,
                      p.pad_x,
                      p.pad_y,
                      phase_y,
                      first_y};
  return launch(kernel, ceil_div(job.threads, kThreads), kThreads, shared_bytes, stream, job);
}

template <class T, class A>
bool attempt(const Upfirdn2dParams& params, Stream stream, Status& status) {
  if (!axes_accept<A, A>(params)) return false;
  const int phase = A::phase(params.pad_y);
  status = run<T>(small_filter_kernel<T, A>, params, ceil_div(params.y.size.h + phase, kRows), phase,
                  A::first_input(params.pad_y), 0, stream);
  return true;
}

}  // namespace direct

bool try_direct(const Upfirdn2dParams& params, Stream stream, Status& status) {
  return with_tuned_dtype(params.dtype, [&](auto element) {
    using T = decltype(element);
    return attempt<T, Same4>(params, stream, status) || attempt<T, Up4>(params, stream, status) ||
           attempt<T, Down4>(params, stream, status);
  });
}

Status run_direct(const Upfirdn2dParams& params, Stream stream) {
  return with_dtype(params.dtype, [&](auto element) {
    using T = decltype(element);
    const Dims& size = params.y.size;
    const int64_t bands = ceil_div(size.h, kRows * params.up_y) * params.up_y;
    const int taps = params.filter.width * params.filter.height;
    if (taps > kMaxStagedTaps) return run<T>(any_filter_kernel<T, 1, kRows, false>, params, bands, 0, 0, 0, stream);
    const size_t shared = taps * sizeof(Real<T>);
    if (!has_packed_pixels<T>(params.x) || !has_packed_pixels<T>(params.y)) {
      return run<T>(any_filter_kernel<T, 1, kRows, true>, params, bands, 0, 0, shared, stream);
    }
    constexpr int kChannels = kPerPack<Real<T>>;
    Upfirdn2dParams grouped = params;
    grouped.y.size.c /= kChannels;
    grouped.y.stride.c = grouped.x.stride.c = kChannels;
    // With too few threads to hide latency, a band is one row, which makes four times as many threads.
    return size.n * grouped.y.size.c * size.w * bands < kFewThreads * params.processors
               ? run<T>(any_filter_kernel<T, kChannels, 1, true>, grouped, size.h, 0, 0, shared, stream)
               : run<T>(any_filter_kernel<T, kChannels, kRows, true>, grouped, bands, 0, 0, shared, stream);
  });
}

}  // namespace fusedops
