// upfirdn2d straight from global memory, through the cache. A thread makes four outputs of one column, and neighbouring
// threads follow the output's order in memory. With no tile to fill, this suits any layout and the smallest images.
#include "common/tile.cuh"
#include "upfirdn2d/routes.h"
#include "upfirdn2d/tuned.cuh"

namespace fusedops {
inline namespace direct {

constexpr int kThreads = 128, kRows = 4, kMaxStagedTaps = 1024;

template <class T>
struct Job {
  Planes<T> y, x;
  Taps<T> taps;
  // A thread's index is [n, outer channel, band, column, inner channel], where one kind of channel has the size 1.
  Divider inner, columns, bands, outer;
  int64_t threads;
  int up_x, up_y, down_x, down_y, pad_x, pad_y, phase_y, first_y;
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
  T loaded[kInputs][kReach] = {};
#pragma unroll
  for (int i = 0; i < kInputs; ++i, line += job.x.stride.h) {
#pragma unroll
    for (int k = 0; k < kReach; ++k) {
      if (unsigned(top + i) < unsigned(job.x.height) && unsigned(left + k) < unsigned(job.x.width))
        loaded[i][k] = line[k * job.x.stride.w];
    }
  }
  const float own = job.taps.gain * job.taps.at(threadIdx.x % 16 / 4, threadIdx.x % 4);
  float weights[4 * kReach], out[kRows][1] = {};
#pragma unroll
  for (int i = 0; i < 4 * kReach; ++i) weights[i] = __shfl_sync(kAllLanes, own, (i + left) * A::kUp - position);
#pragma unroll
  for (int i = 0; i < kInputs; ++i) {
    float in[kReach];
#pragma unroll
    for (int k = 0; k < kReach; ++k) in[k] = widen(loaded[i][k]);
    add_row<Axis<1, 1, kReach>, A>(out, i, in, weights);
  }
  const int row = at.band * kRows - job.phase_y;
  T* to = at.to + (row * job.y.stride.h + at.column * job.y.stride.w);
#pragma unroll
  for (int i = 0; i < kRows; ++i, to += job.y.stride.h) {
    if (at.real && unsigned(row + i) < unsigned(job.y.height)) *to = narrow<T>(out[i][0]);
  }
}

// A band's rows are `up` apart, so they use the same taps.
template <class T>
__global__ void __launch_bounds__(kThreads) any_filter_kernel(const Job<T> job) {
  const int taps_x = job.taps.filter.width, taps_y = job.taps.filter.height;
  const bool staged = taps_x * taps_y <= kMaxStagedTaps;
  Real<T>* const weights = reinterpret_cast<Real<T>*>(shared_memory());
  for (int i = threadIdx.x; staged && i < taps_x * taps_y; i += kThreads)
    weights[i] = job.taps.at(i / taps_x, i % taps_x);
  const Place<T> at(job);
  __syncthreads();
  const int row = at.band / job.up_y * job.up_y * (kRows - 1) + at.band;
  if (!at.real || row >= job.y.height) return;

  const int start_x = at.column * job.down_x - job.pad_x, start_y = row * job.down_y - job.pad_y;
  const int left = ceil_div(greater(start_x, 0), job.up_x), first_tap = left * job.up_x - start_x;
  const int end_tap = lesser(taps_x, job.x.width * job.up_x - start_x);
  const int64_t apart = job.down_y * job.x.stride.h;
  Real<T> sums[kRows] = {};
  // From the first input row that lies on the image for the band's last row.
#pragma unroll 1
  for (int top = greater(-floor_div(-start_y, job.up_y), (1 - kRows) * job.down_y); top < job.x.height; ++top) {
    const int tap_y = top * job.up_y - start_y;
    if (tap_y >= taps_y) break;
    const T* from = at.from + (top * job.x.stride.h + left * job.x.stride.w);
#pragma unroll 2
    for (int tap = first_tap; tap < end_tap; tap += job.up_x, from += job.x.stride.w) {
      T loaded[kRows] = {};
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (unsigned(top + i * job.down_y) < unsigned(job.x.height)) loaded[i] = from[i * apart];
      }
      const Real<T> weight = staged ? weights[tap_y * taps_x + tap] : job.taps.at(tap_y, tap);
#pragma unroll
      for (int i = 0; i < kRows; ++i) sums[i] += weight * widen(loaded[i]);
    }
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const int own = row + i * job.up_y;
    if (own < job.y.height)
      at.to[own * job.y.stride.h + at.column * job.y.stride.w] = narrow<T>(job.taps.gain * sums[i]);
  }
}

template <class T>
Status run(void (*kernel)(Job<T>), const Upfirdn2dParams& p, int64_t bands, int phase_y, int first_y,
           size_t shared_bytes, Stream stream) {
  const Dims& size = p.y.size;
  const int64_t inner = is_channels_last(p.y) ? size.c : 1;
  const Job<T> job = {Planes<T>(p.y),
                      Planes<T>(p.x),
                      Taps<T>(p.filter, p.flip, p.gain),
                      Divider(inner),
                      Divider(size.w),
                      Divider(bands),
                      Divider(size.c / inner),
                      size.n * size.c * size.w * bands,
                      p.up_x,
                      p.up_y,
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
    const int64_t bands = ceil_div(params.y.size.h, kRows * params.up_y) * params.up_y;
    const int taps = params.filter.width * params.filter.height;
    return run<T>(any_filter_kernel<T>, params, bands, 0, 0, taps <= kMaxStagedTaps ? taps * sizeof(Real<T>) : 0,
                  stream);
  });
}

}  // namespace fusedops
