// upfirdn2d for any factors, filter, strides and dtype.
//   y[i, j] = gain * sum over (a, c) of K[a, c] * Z[i * down + a - pad_y, j * down + c - pad_x]
// K is the filter, and Z is x with zeros inserted; upfirdn2d.h has the details.
//
// A tile is a rectangle of one plane's outputs. A block keeps the tile's inputs and the filter in shared memory, and
// runs a separable filter there as two passes. If even a small tile does not fit, the call goes to direct.cu.
#include "common/fir.cuh"
#include "common/tile.cuh"
#include "upfirdn2d/routes.h"

namespace fusedops {
inline namespace general {

constexpr int kMaxThreads = 256;
// Outputs of one column that a thread makes together. They are `up` rows apart, so they use the same taps.
constexpr int kShared = 4;

struct Resampling {
  Divider up;
  int down, taps;

  // For the output at `position` of the upsampled axis (not negative): its first input, and the tap that meets it.
  __device__ __forceinline__ void start(int position, int& input, int& tap) const {
    input = up.quotient(position + up.divisor - 1);
    tap = input * up.divisor - position;
  }

  // How many inputs such an output meets.
  __device__ __forceinline__ int reach(int tap) const { return up.quotient(taps - tap + up.divisor - 1); }

  int64_t inputs(int64_t outputs) const { return ((outputs - 1) * down + taps + up.divisor - 2) / up.divisor + 1; }
};

// The inputs that an output meets along one axis, and how far apart they and their weights are.
struct Walk {
  int count, input, weight;
};

// For outputs whose inputs start `apart` from each other.
template <class S>
__device__ __forceinline__ void add_apart(Real<S> (&sums)[kShared], const S* corner, const Real<S>* weights,
                                          const Walk& outer, const Walk& inner, int apart) {
#pragma unroll 1
  for (int j = 0; j < outer.count; ++j, corner += outer.input, weights += outer.weight) {
#pragma unroll 4
    for (int k = 0; k < inner.count; ++k) {
      const S* const in = corner + k * inner.input;
#pragma unroll
      for (int i = 0; i < kShared; ++i) sums[i] += weights[k * inner.weight] * widen(in[i * apart]);
    }
  }
}

// For outputs whose inputs start one step of `inner` from each other, so that each step needs only one new input.
template <class S>
__device__ __forceinline__ void add_sliding(Real<S> (&sums)[kShared], const S* corner, const Real<S>* weights,
                                            const Walk& outer, const Walk& inner) {
#pragma unroll 1
  for (int j = 0; j < outer.count; ++j, corner += outer.input, weights += outer.weight) {
    const S* in = corner;
    const Real<S>* weight = weights;
    Real<S> window[kShared];
#pragma unroll
    for (int i = 0; i < kShared - 1; ++i, in += inner.input) window[i] = widen(*in);
#pragma unroll 1
    for (int left = inner.count; left > 0; left -= kShared) {
#pragma unroll
      for (int k = 0; k < kShared; ++k, in += inner.input, weight += inner.weight) {
        if (k >= left) break;
        window[(k + kShared - 1) % kShared] = widen(*in);
#pragma unroll
        for (int i = 0; i < kShared; ++i) sums[i] += *weight * window[(k + i) % kShared];
      }
    }
  }
}

// Computes `rows` x `columns` outputs from a tile in shared memory and hands them to emit(row, column, value).
// Output 0 lies `offset` upsampled pixels after input 0. The tile must reach to a multiple of kShared * up rows.
template <class S, class Emit>
__device__ __forceinline__ void resample(const S* tile, int pitch, const Real<S>* weights, const Resampling& x,
                                         const Resampling& y, int offset_x, int offset_y, const Divider& columns,
                                         int rows, Emit emit) {
  const int up_x = x.up.divisor, up_y = y.up.divisor, apart = y.down * pitch;
  for (int item = threadIdx.x;; item += blockDim.x) {
    int group = item;
    const int column = columns.peel(group), phase = y.up.peel(group), row = group * kShared * up_y + phase;
    if (row >= rows) return;
    int input_x, first_tap, input_y, tap_y;
    x.start(column * x.down + offset_x, input_x, first_tap);
    y.start(row * y.down + offset_y, input_y, tap_y);
    Real<S> sums[kShared] = {};
    const S* const corner = tile + input_y * pitch + input_x;
    const Real<S>* const first_weight = weights + tap_y * x.taps + first_tap;
    const Walk across = {x.reach(first_tap), 1, up_x}, along = {y.reach(tap_y), pitch, up_y * x.taps};
    if (y.down == 1 && y.taps > up_y) {
      add_sliding(sums, corner, first_weight, across, along);
    } else if (y.taps > x.taps) {
      add_apart(sums, corner, first_weight, across, along, apart);
    } else {
      add_apart(sums, corner, first_weight, along, across, apart);
    }
#pragma unroll
    for (int i = 0; i < kShared; ++i) emit(row + i * up_y, column, sums[i]);
  }
}

template <class T>
struct Job {
  Planes<T> y, x;
  Taps<T> taps;
  TileGrid grid;
  Resampling along_x, along_y, untouched;
  int pad_x, pad_y;
  TileShape in;
  Divider columns;
  int rows, tile_bytes, weight_count;
};

template <class T>
__global__ void __launch_bounds__(kMaxThreads) tiled_kernel(const Job<T> job) {
  using R = Real<T>;
  Pack* const tile = reinterpret_cast<Pack*>(shared_memory());
  R* const weights = reinterpret_cast<R*>(shared_memory() + job.tile_bytes);
  const TileGrid::Position at = job.grid.locate(blockIdx.x);
  const int left = at.x * job.columns.divisor, top = at.y * job.rows;
  const int start_x = left * job.along_x.down - job.pad_x, start_y = top * job.along_y.down - job.pad_y;
  const int first_x = floor_div(start_x, job.along_x.up.divisor), first_y = floor_div(start_y, job.along_y.up.divisor);
  const int offset_x = start_x - first_x * job.along_x.up.divisor,
            offset_y = start_y - first_y * job.along_y.up.divisor;

  load_tile<2>(job.x, job.x.plane(at.n, at.c), first_y, first_x, 1, job.in, tile, [](int index) { return index; });
  const bool separable = job.taps.filter.separable;
  for (int i = threadIdx.x; i < job.weight_count; i += blockDim.x) {
    weights[i] = separable ? job.taps.factor(i) : job.taps.at(i / job.along_x.taps, i % job.along_x.taps);
  }
  tile_barrier();

  T* const corner = job.y.plane(at.n, at.c) + (top * job.y.stride.h + left * job.y.stride.w);
  const int rows = lesser(job.rows, job.y.height - top), columns = job.y.width - left;
  const auto store = [&](int row, int column, R value) {
    if (row < rows && column < columns)
      corner[row * job.y.stride.h + column * job.y.stride.w] = narrow<T>(job.taps.gain * value);
  };
  const T* const in = reinterpret_cast<const T*>(tile);
  const int pitch = job.in.packs.divisor * kPerPack<T>;
  if (!separable) {
    resample(in, pitch, weights, job.along_x, job.along_y, offset_x, offset_y, job.columns, rows, store);
    return;
  }
  R* const between = weights + job.weight_count;
  resample(in, pitch, weights, job.along_x, job.untouched, offset_x, 0, job.columns, job.in.rows.divisor,
           [&](int row, int column, R value) { between[row * job.columns.divisor + column] = value; });
  __syncthreads();
  resample(between, job.columns.divisor, weights, job.untouched, job.along_y, 0, offset_y, job.columns, rows, store);
}

template <class T>
Status run(const Upfirdn2dParams& params, Stream stream) {
  const Dims& size = params.y.size;
  const Filter& filter = params.filter;
  Job<T> job = {Planes<T>(params.y),
                Planes<T>(params.x),
                Taps<T>(filter, params.flip, params.gain),
                TileGrid(),
                {Divider(params.up_x), params.down_x, filter.width},
                {Divider(params.up_y), params.down_y, filter.height},
                {Divider(1), 1, 1},
                params.pad_x,
                params.pad_y};
  const int64_t weight_count = int64_t{filter.width} * (filter.separable ? 1 : filter.height);
  const int64_t group = int64_t{kShared} * params.up_y;

  // From 64 x 64 outputs down to 8 x 4, halving the sides in turn. Half the limit keeps several blocks resident.
  for (int step = 0; step < 8; ++step) {
    const int columns = even_part(size.w, 64 >> step / 2);
    const int64_t rows = round_up(even_part(size.h, 64 >> (step + 1) / 2), group);
    const int64_t packs = ceil_div(job.along_x.inputs(columns), kPerPack<T>);
    const int64_t in_rows = round_up(job.along_y.inputs(rows), kShared);
    if (packs > kMaxThreads || in_rows > kSharedLimit || rows > kSharedLimit || weight_count > kSharedLimit) continue;
    const int64_t tile_bytes = in_rows * packs * sizeof(Pack);
    const int64_t bytes = tile_bytes + (weight_count + (filter.separable ? in_rows * columns : 0)) * sizeof(Real<T>);
    if (bytes > (step < 2 ? kSharedLimit / 2 : kSharedLimit)) continue;

    job.grid = TileGrid(ceil_div(size.w, columns), ceil_div(size.h, rows), size.c, size.n);
    job.columns = Divider(columns);
    job.in = TileShape(in_rows, packs);
    job.rows = static_cast<int>(rows);
    job.tile_bytes = static_cast<int>(tile_bytes);
    job.weight_count = static_cast<int>(weight_count);
    const int64_t busy = greater(columns * rows / kShared, in_rows * packs / 2);
    const int threads = static_cast<int>(lesser<int64_t>(round_up(busy, kWarp), kMaxThreads));
    return launch(tiled_kernel<T>, job.grid.blocks, threads, static_cast<size_t>(bytes), stream, job);
  }
  return run_direct(params, stream);
}

}  // namespace general

Status run_general(const Upfirdn2dParams& params, Stream stream) {
  return with_dtype(params.dtype, [&](auto element) { return run<decltype(element)>(params, stream); });
}

}  // namespace fusedops
