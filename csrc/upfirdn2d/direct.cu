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

// A band's rows are `up` apart, so they use the same taps.
template <class T, bool kStaged>
__global__ void __launch_bounds__(kThreads) any_filter_kernel(const Job<T> job) {
  const int taps_x = job.taps.filter.width, taps_y = job.taps.filter.height, up_x = job.up_x.divisor,
            up_y = job.up_y.divisor;
  Real<T>* const weights = reinterpret_cast<Real<T>*>(shared_memory());
  for (int i = threadIdx.x; kStaged && i < taps_x * taps_y; i += kThreads)
    weights[i] = job.taps.at(i / taps_x, i % taps_x);
  const Place<T> at(job);
  __syncthreads();
  const int row = job.up_y.quotient(at.band) * up_y * (kRows - 1) + at.band;
  if (!at.real || row >= job.y.height) return;

  // The first input column on the image, and the first input row that is on it for the band's last row.
  const int start_x = at.column * job.down_x - job.pad_x, start_y = row * job.down_y - job.pad_y,
            above = (kRows - 1) * job.down_y;
  const int left = job.up_x.quotient(greater(start_x, 0) + up_x - 1),
            end_tap = lesser(taps_x, job.x.width * up_x - start_x);
  const int top = job.up_y.quotient(greater(start_y + above * up_y, 0) + up_y - 1) - above;
  const int first_tap = top * up_y - start_y, last_tap = lesser(taps_y, job.x.height * up_y - start_y) - 1;
  const int rows = last_tap < first_tap ? 0 : job.up_y.quotient(last_tap - first_tap) + 1;
  const int64_t apart = job.down_y * job.x.stride.h;
  const T* corner = at.from + (top * job.x.stride.h + left * job.x.stride.w);
  Real<T> sums[kRows] = {};
  const auto add = [&](int line, int tap, const T* from, bool checked) {
    Real<T> in[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i, from += apart)
      in[i] = !checked || unsigned(top + line + i * job.down_y) < unsigned(job.x.height) ? widen(*from) : 0;
    const int tap_y = first_tap + line * up_y;
    const Real<T> weight = kStaged ? weights[tap_y * taps_x + tap] : job.taps.at(tap_y, tap);
#pragma unroll
    for (int i = 0; i < kRows; ++i) sums[i] += weight * in[i];
  };
  // Away from the top and the bottom nothing needs checking, and the filter's longer axis is the inner loop.
  const bool inside = top >= 0 && top + rows + above <= job.x.height;
  if (inside && taps_y > taps_x) {
#pragma unroll 1
    for (int tap = left * up_x - start_x; tap < end_tap; tap += up_x, corner += job.x.stride.w) {
      const T* from = corner;
#pragma unroll 2
      for (int line = 0; line < rows; ++line, from += job.x.stride.h) add(line, tap, from, false);
    }
  } else {
#pragma unroll 1
    for (int line = 0; line < rows; ++line, corner += job.x.stride.h) {
      const T* from = corner;
      if (inside) {
#pragma unroll 2
        for (int tap = left * up_x - start_x; tap < end_tap; tap += up_x, from += job.x.stride.w)
          add(line, tap, from, false);
      } else {
#pragma unroll 1
        for (int tap = left * up_x - start_x; tap < end_tap; tap += up_x, from += job.x.stride.w)
          add(line, tap, from, true);
      }
    }
  }
  T* to = at.to + (row * job.y.stride.h + at.column * job.y.stride.w);
#pragma unroll
  for (int i = 0; i < kRows; ++i, to += up_y * job.y.stride.h) {
    if (row + i * up_y < job.y.height) *to = narrow<T>(job.taps.gain * sums[i]);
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
    const int64_t bands = ceil_div(params.y.size.h, kRows * params.up_y) * params.up_y;
    const int taps = params.filter.width * params.filter.height;
    if (taps > kMaxStagedTaps) return run<T>(any_filter_kernel<T, false>, params, bands, 0, 0, 0, stream);
    return run<T>(any_filter_kernel<T, true>, params, bands, 0, 0, taps * sizeof(Real<T>), stream);
  });
}

}  // namespace fusedops
