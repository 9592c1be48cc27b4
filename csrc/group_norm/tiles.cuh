// How the passes over groups share out their work. A pass measures each channel, merges the channels of each group, and
// then applies the group's total to every element.
//
// A block takes a tile: some channels and some pixels of one image. If a tile can hold whole groups, one launch does
// everything, and reads the tile again from the cache. Otherwise three launches measure, merge and apply.
#pragma once

#include <numeric>

#include "common/dynamic.cuh"
#include "common/integer.cuh"
#include "common/vector.cuh"
#include "group_norm/group_norm.h"

namespace fusedops {
inline namespace groups {

constexpr int kMostThreads = 512, kSplitThreads = 256, kVector = 4;

struct Tiling {
  int vector;             // Elements in each access: channels if those are last, and otherwise pixels.
  int width;              // The channels of a tile.
  int columns, lanes;     // Its threads across the channels, and along the pixels.
  int64_t slabs, chunks;  // An image's tiles across the channels, and along the pixels.
  int64_t length;         // The pixels of a tile.
  bool has_whole_groups;
};

inline Tiling tiling_for(const GroupShape& shape) {
  constexpr int64_t kSector = 32, kMostWidth = 128, kLeastSteps = 4, kMostSteps = 32;
  constexpr int64_t kTinyTile = 2048, kQuickTile = 48 * 1024;         // Elements.
  constexpr int64_t kCachedTile = 64 * 1024, kLargestTile = 1 << 19;  // Bytes.
  const bool is_wide = shape.dtype == DType::kFloat64;
  const int64_t bytes = is_wide ? 8 : shape.dtype == DType::kFloat32 ? 4 : 2;
  const int vector = !is_wide && (shape.channels_last ? shape.channels : shape.pixels) % kVector == 0 ? kVector : 1;
  const int across = shape.channels_last ? vector : 1, along = shape.channels_last ? 1 : vector;
  const int64_t accesses = shape.pixels / along, enough = 4 * int64_t{shape.processors};
  const auto tiles = [&](int64_t width) { return shape.batch * ceil_div(shape.channels, width); };

  // A row of a tile fills whole sectors even in float16.
  const int64_t group = shape.channels / shape.groups;
  int64_t width = lesser(shape.channels_last ? std::lcm(group, kSector / 2) : group, shape.channels);
  while (2 * width <= lesser(shape.channels, kMostWidth)) {
    const int64_t doubled = 2 * width * shape.pixels;
    if (doubled > kTinyTile && (doubled * bytes > kCachedTile || tiles(2 * width) < enough)) break;
    width *= 2;
  }
  const int64_t elements = width * shape.pixels;
  const bool is_busy = 2 * tiles(width) >= enough && elements * bytes <= kLargestTile;
  const bool is_whole = width <= 2 * kMostWidth && (elements <= kQuickTile || is_busy);
  const int64_t threads = is_whole ? kMostThreads : kSplitThreads, most_lanes = ceil_div(accesses, kLeastSteps);
  if (!is_whole) {
    const int64_t columns = shape.channels_last ? threads : threads / lesser(threads, most_lanes);
    width = across * even_part(shape.channels / across, columns);
  }
  const int columns = static_cast<int>(width / across), lanes = static_cast<int>(lesser(threads / columns, most_lanes));
  const int64_t steps = tiles(width) * accesses / (lanes * greater(enough, int64_t{1}));
  const int64_t length = is_whole ? shape.pixels : along * lanes * greater(kLeastSteps, lesser(steps, kMostSteps));
  return {vector,
          static_cast<int>(width),
          columns,
          lanes,
          ceil_div(shape.channels, width),
          ceil_div(shape.pixels, length),
          length,
          is_whole};
}

template <class R>
__device__ __forceinline__ R entry(const Table& table, int64_t n, int64_t channel, R absent) {
  if (!table.data) return absent;
  return load_any<R>(table.data, table.dtype, n * table.image_stride + channel * table.channel_stride);
}

// The elements of one thread. It keeps to its channels, and steps along the pixels.
struct Walk {
  int64_t n, chunk, first_channel, start, stride;
  int column, lane, steps;
  bool channels_last, is_idle;

  __device__ __forceinline__ Walk(const GroupShape& shape, const Tiling& tiling, unsigned tile)
      : channels_last(shape.channels_last) {
    const unsigned slabs = static_cast<unsigned>(tiling.slabs), chunks = static_cast<unsigned>(tiling.chunks);
    const int thread = threadIdx.x, along = channels_last ? 1 : tiling.vector;
    n = tile / slabs / chunks, chunk = tile / slabs % chunks;
    column = channels_last ? thread % tiling.columns * tiling.vector : thread / tiling.lanes;
    lane = channels_last ? thread / tiling.columns : thread % tiling.lanes;
    first_channel = int64_t{tile % slabs} * tiling.width + column;
    is_idle = thread >= tiling.columns * tiling.lanes || first_channel >= shape.channels;
    const int64_t pixel = chunk * tiling.length + lane * along;
    const int left = static_cast<int>(lesser((chunk + 1) * tiling.length, shape.pixels) - pixel);
    steps = left > 0 ? ceil_div(left, tiling.lanes * along) : 0;
    start = channels_last ? (n * shape.pixels + pixel) * shape.channels + first_channel
                          : (n * shape.channels + first_channel) * shape.pixels + pixel;
    stride = tiling.lanes * (channels_last ? shape.channels : along);
  }

  // Of the element with this index in a vector.
  __device__ __forceinline__ int64_t channel(int i) const { return first_channel + (channels_last ? i : 0); }

  // Several loads are under way before the first is used. Going backwards begins with what the cache has kept.
  template <bool kBackwards, class Load, class Use>
  __device__ __forceinline__ void each(Load load, Use use) const {
    using Item = decltype(load(start));
    constexpr int kAhead = sizeof(Item) <= 8 ? 8 : 4;
    const int64_t step = kBackwards ? -stride : stride;
    int64_t at = kBackwards ? start + (steps - 1) * stride : start;
#pragma unroll 1
    for (int left = steps; left > 0; left -= kAhead, at += kAhead * step) {
      Item items[kAhead];
#pragma unroll
      for (int k = 0; k < kAhead; ++k) {
        if (k < left) items[k] = load(at + k * step);
      }
#pragma unroll
      for (int k = 0; k < kAhead; ++k) {
        if (k < left) use(items[k], at + k * step);
      }
    }
  }
};

// Merges `sums`, which is [outer, count, inner], along its middle axis and into the first place of that. The whole
// block must call it.
template <class Sum>
__device__ __forceinline__ void fold(Sum* sums, int outer, int count, int inner) {
  __syncthreads();
  for (int left = count; left > 1; left = (left + 1) / 2) {
    const int pairs = left / 2 * inner, distance = (left + 1) / 2 * inner;
    for (int k = threadIdx.x; k < outer * pairs; k += blockDim.x) {
      Sum* const first = sums + (outer == 1 ? k : k / pairs * count * inner + k % pairs);
      *first = first->merged(first[distance]);
    }
    __syncthreads();
  }
}

// A Pass has the types Params and Sum, the number kCount of elements in an access, and these static functions:
//   measure(params, walk, sums)       gives a Sum for each element of the thread's vector
//   for_group(params, n, c, sum)      takes a channel's total, and returns what the channel adds to its group's
//   apply(params, walk, totals)       takes the group's total for each element of the vector
template <class Pass>
struct Job {
  typename Pass::Params params;
  GroupShape shape;
  Tiling tiling;
  typename Pass::Sum *parts, *totals;  // [N, C, chunks] and [N, groups], unless tiles have whole groups.
  int group;                           // Its channels.
  bool measures, applies;
};

// Leaves the totals of the tile's channels at the start of `shared`.
template <class Pass>
__device__ __forceinline__ void measure_tile(const Job<Pass>& job, const Walk& walk, typename Pass::Sum* shared) {
  typename Pass::Sum sums[Pass::kCount] = {};
  if (!walk.is_idle) Pass::measure(job.params, walk, sums);
  if (threadIdx.x < job.tiling.columns * job.tiling.lanes) {
    auto* const own = shared + walk.lane * job.tiling.width + walk.column;
#pragma unroll
    for (int i = 0; i < Pass::kCount; ++i) {
      if (walk.channels_last || i == 0) {
        own[i] = sums[i];
      } else {
        *own = own->merged(sums[i]);
      }
    }
  }
  fold(shared, 1, job.tiling.lanes, job.tiling.width);
}

template <class Pass>
__global__ void __launch_bounds__(kMostThreads, Pass::kBlocks) tile_kernel(const Job<Pass> job) {
  using Sum = typename Pass::Sum;
  const Tiling& tiling = job.tiling;
  const Walk walk(job.shape, tiling, job.measures ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
  Sum* const shared = reinterpret_cast<Sum*>(shared_memory());
  if (job.measures) {
    measure_tile(job, walk, shared);
    const int64_t first = walk.first_channel - walk.column;
    for (int c = threadIdx.x; c < tiling.width && first + c < job.shape.channels; c += blockDim.x) {
      if (tiling.has_whole_groups) {
        shared[c] = Pass::for_group(job.params, walk.n, first + c, shared[c]);
      } else {
        job.parts[(walk.n * job.shape.channels + first + c) * tiling.chunks + walk.chunk] = shared[c];
      }
    }
    if (job.applies) fold(shared, tiling.width / job.group, job.group, 1);
  }
  if (!job.applies || walk.is_idle) return;
  Sum totals[Pass::kCount];
#pragma unroll
  for (int i = 0; i < Pass::kCount; ++i) {
    const int column = walk.column + (walk.channels_last ? i : 0);
    totals[i] = job.measures ? shared[column / job.group * job.group]
                             : job.totals[walk.n * job.shape.groups + static_cast<int>(walk.channel(i)) / job.group];
  }
  Pass::apply(job.params, walk, totals);
}

// A block takes one group of one image, a few channels at a time.
template <class Pass>
__global__ void __launch_bounds__(kSplitThreads) merge_kernel(const Job<Pass> job) {
  using Sum = typename Pass::Sum;
  Sum* const shared = reinterpret_cast<Sum*>(shared_memory());
  const int64_t chunks = job.tiling.chunks, n = blockIdx.x / static_cast<unsigned>(job.shape.groups);
  const int64_t first = (blockIdx.x - n * job.shape.groups) * job.group;
  const int columns = lesser(job.group, static_cast<int>(blockDim.x));
  const int lanes = static_cast<int>(lesser(int64_t{blockDim.x / columns}, chunks));
  const int column = threadIdx.x / lanes, lane = threadIdx.x % lanes;
  Sum total = {};
  for (int base = 0; base < job.group; base += columns) {
    const int64_t channel = first + base + column;
    const bool exists = column < columns && base + column < job.group;
    Sum sum = {};
#pragma unroll 4
    for (int64_t chunk = lane; chunk < (exists ? chunks : 0); chunk += lanes) {
      sum = sum.merged(job.parts[(n * job.shape.channels + channel) * chunks + chunk]);
    }
    shared[threadIdx.x] = sum;
    fold(shared, columns, lanes, 1);
    if (exists && lane == 0) total = total.merged(Pass::for_group(job.params, n, channel, shared[threadIdx.x]));
    __syncthreads();
  }
  if (lane == 0 && column < columns) shared[column] = total;
  fold(shared, 1, columns, 1);
  if (threadIdx.x == 0) job.totals[blockIdx.x] = shared[0];
}

template <class Pass>
Status run_pass(const typename Pass::Params& params, const GroupShape& shape, const Tiling& tiling, void* workspace,
                bool applies, Stream stream) {
  using Sum = typename Pass::Sum;
  if (shape.channels > INT32_MAX) return kTooLarge;
  const int64_t tiles = shape.batch * tiling.slabs * tiling.chunks;
  const int threads = round_up(tiling.columns * tiling.lanes, kWarp);
  const size_t shared = sizeof(Sum) * tiling.lanes * tiling.width;
  Job<Pass> job = {params, shape,  tiling, nullptr, nullptr, static_cast<int>(shape.channels / shape.groups),
                   true,   applies};
  if (tiling.has_whole_groups) return launch(tile_kernel<Pass>, tiles, threads, shared, stream, job);
  job.totals = static_cast<Sum*>(workspace), job.parts = job.totals + shape.batch * shape.groups, job.applies = false;
  Status status = launch(tile_kernel<Pass>, tiles, threads, shared, stream, job);
  if (status) return status;
  const int mergers = static_cast<int>(round_up(lesser(job.group * tiling.chunks, int64_t{kSplitThreads}), kWarp));
  status = launch(merge_kernel<Pass>, shape.batch * shape.groups, mergers, sizeof(Sum) * mergers, stream, job);
  if (status || !applies) return status;
  job.measures = false, job.applies = true;
  return launch(tile_kernel<Pass>, tiles, threads, 0, stream, job);
}

}  // namespace groups
}  // namespace fusedops
