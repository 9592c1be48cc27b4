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

// A multiprocessor runs two blocks of `most` threads. Smaller blocks are quicker if all the tiles then run at once.
inline int threads_for(int64_t tiles, int64_t width, int processors, int most) {
  constexpr int64_t kLeastThreads = 128;
  for (int threads = most; threads >= greater(kLeastThreads, width); threads /= 2) {
    if (tiles * threads <= int64_t{2} * most * processors) return threads;
  }
  return most;
}

// The threads of a tile with whole groups have no bearing on the workspace.
inline Tiling tiling_for(const GroupShape& shape, int whole_threads = kMostThreads) {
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
  const bool is_sparse = 2 * tiles(kSector / 2) <= shape.processors;  // Then more blocks matter more.
  int64_t width = lesser(shape.channels_last ? std::lcm(group, kSector / (is_sparse ? 4 : 2)) : group, shape.channels);
  while (2 * width <= lesser(shape.channels, kMostWidth)) {
    const int64_t doubled = 2 * width * shape.pixels;
    if (doubled > kTinyTile && (doubled * bytes > kCachedTile || tiles(2 * width) < enough)) break;
    width *= 2;
  }
  const int64_t elements = width * shape.pixels;
  const bool is_busy = 2 * tiles(width) >= enough && elements * bytes <= kLargestTile;
  const bool is_whole = width <= 2 * kMostWidth && (elements <= kQuickTile || is_busy);
  const int64_t threads = is_whole ? threads_for(tiles(width), width, shape.processors, whole_threads) : kSplitThreads;
  const int64_t most_lanes = ceil_div(accesses, kLeastSteps);
  if (!is_whole) {
    const int64_t columns = shape.channels_last ? kMostWidth : threads / lesser(threads, most_lanes);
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
  const int64_t at = n * table.image_stride + channel * table.channel_stride;
  // With no conversion, nothing waits for the load until its value is used.
  if (table.dtype == DType::kFloat32) return static_cast<const float*>(table.data)[at];
  return load_any<R>(table.data, table.dtype, at);
}

// A launch's Tiling, in the form that threads divide by.
struct Grid {
  Divider slabs, chunks, rows, stride, group;  // A row is the neighbouring threads: columns or lanes.

  Grid(const GroupShape& shape, const Tiling& tiling)
      : slabs(tiling.slabs),
        chunks(tiling.chunks),
        rows(shape.channels_last ? tiling.columns : tiling.lanes),
        stride(tiling.lanes * (shape.channels_last ? 1 : tiling.vector)),
        group(shape.channels / shape.groups) {}
};

// The elements of one thread. It keeps to its channels, and steps along the pixels.
struct Walk {
  int64_t start;
  int stride;                   // Products of 64 bits would take several instructions for each access.
  int n, chunk, first_channel;  // The tile's.
  int column, lane, steps;
  bool channels_last;

  __device__ __forceinline__ Walk(const GroupShape& shape, const Tiling& tiling, const Grid& grid, int tile)
      : n(tile), channels_last(shape.channels_last) {
    first_channel = grid.slabs.peel(n) * tiling.width, chunk = grid.chunks.peel(n);
    int row = threadIdx.x;
    const int place = grid.rows.peel(row), along = channels_last ? 1 : tiling.vector;
    column = channels_last ? place * tiling.vector : row, lane = channels_last ? row : place;
    const int64_t channel = first_channel + column, pixel = chunk * tiling.length + lane * along;
    const int left = static_cast<int>(lesser((chunk + 1) * tiling.length, shape.pixels) - pixel);
    const bool is_idle = threadIdx.x >= tiling.columns * tiling.lanes || channel >= shape.channels || left <= 0;
    steps = is_idle ? 0 : grid.stride.quotient(left - 1) + 1;
    start = channels_last ? (n * shape.pixels + pixel) * shape.channels + channel
                          : (n * shape.channels + channel) * shape.pixels + pixel;
    stride = tiling.lanes * (channels_last ? static_cast<int>(shape.channels) : along);
  }

  // Of the tile's channels, those of a vector's elements.
  template <class Channel, int kCount>
  __device__ __forceinline__ void take(const Channel* all, Channel (&own)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) own[i] = all[column + (channels_last ? i : 0)];
  }

  // Several loads are under way before the first is used. Going backwards begins with what the cache has kept.
  template <bool kBackwards, class Load, class Use>
  __device__ __forceinline__ void each(Load load, Use use) const {
    using Item = decltype(load(start));
    constexpr int kAhead = sizeof(Item) <= 8 ? 8 : 4;
    const int64_t step = kBackwards ? -stride : stride;
    int64_t at = kBackwards ? start + int64_t{steps - 1} * stride : start;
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

// Merges `count` sums, which are `stride` apart, into the first. The whole block must call it. Each thread names a row
// of sums by its first, and its own place among the `threads` that share the row, or a negative one.
template <class Sum>
__device__ __forceinline__ void fold(Sum* row, int stride, int count, int place, int threads) {
  constexpr int kWays = 4;
  __syncthreads();
  for (int left = count; left > 1; left = ceil_div(left, kWays)) {
    const int next = ceil_div(left, kWays);
    for (int k = place; place >= 0 && k < next; k += threads) {
      Sum parts[kWays];
#pragma unroll
      for (int way = 0; way < kWays; ++way) parts[way] = k + way * next < left ? row[(k + way * next) * stride] : Sum{};
      row[k * stride] = parts[0].merged(parts[1]).merged(parts[2].merged(parts[3]));
    }
    __syncthreads();
  }
}

// A Pass has the types Params, Sum and Channel, the number kCount of elements in an access, the number kBlocks of
// the largest blocks that its registers must leave room for, and these functions:
//   read(params, n, c)                       gives a Channel
//   measure(params, walk, channels, sums)    gives a Sum for each element of a vector. It has `channels` if kReadsFirst
//   for_group(params, n, c, channel, sum)    takes a channel's total, and returns what it adds to its group's
//   finish(params, group, channel, total)    completes a Channel. For one in each group, `group` is not negative
//   apply(params, walk, channels)
template <class Pass>
struct Job {
  typename Pass::Params params;
  GroupShape shape;
  Tiling tiling;
  Grid grid;
  Divider width;
  typename Pass::Sum *parts, *totals;  // [N, C, chunks] and [N, groups], unless tiles have whole groups.
  bool measures, applies;
};

// Leaves the totals of the tile's channels at the start of `shared`.
template <class Pass>
__device__ __forceinline__ void measure_tile(const Job<Pass>& job, const Walk& walk,
                                             const typename Pass::Channel* channels, typename Pass::Sum* shared) {
  const Tiling& tiling = job.tiling;
  typename Pass::Sum sums[Pass::kCount] = {};
  if (walk.steps) Pass::measure(job.params, walk, channels, sums);
  if (threadIdx.x < tiling.columns * tiling.lanes) {
    auto* const own = shared + walk.lane * tiling.width + walk.column;
#pragma unroll
    for (int i = 0; i < Pass::kCount; ++i) {
      if (walk.channels_last || i == 0) {
        own[i] = sums[i];
      } else {
        *own = own->merged(sums[i]);
      }
    }
  }
  int place = threadIdx.x;
  const int column = job.width.peel(place), threads = job.width.quotient(blockDim.x);
  fold(shared + column, tiling.width, tiling.lanes, place < threads ? place : -1, threads);
}

// Besides its walk, each of the first threads looks after one of the tile's channels.
template <class Pass>
__global__ void __launch_bounds__(kMostThreads, Pass::kBlocks) tile_kernel(const Job<Pass> job) {
  using Channel = typename Pass::Channel;
  using Sum = typename Pass::Sum;
  const Tiling& tiling = job.tiling;
  const Walk walk(job.shape, tiling, job.grid, job.measures ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
  Channel* const channels = reinterpret_cast<Channel*>(shared_memory());
  Sum* const sums = reinterpret_cast<Sum*>(channels + tiling.width);
  const int thread = threadIdx.x, c = walk.first_channel + thread;
  const bool has_channel = thread < tiling.width && c < job.shape.channels;
  int group = c;
  const int place = job.grid.group.peel(group);
  Channel channel = has_channel ? Pass::read(job.params, walk.n, c) : Channel{};
  if (job.measures) {
    if constexpr (Pass::kReadsFirst) {
      if (has_channel) channels[thread] = channel;
      __syncthreads();
    }
    measure_tile(job, walk, channels, sums);
    if (has_channel && tiling.has_whole_groups) {
      sums[thread] = Pass::for_group(job.params, walk.n, c, channel, sums[thread]);
    } else if (has_channel) {
      job.parts[(walk.n * job.shape.channels + c) * tiling.chunks + walk.chunk] = sums[thread];
    }
    if (!job.applies) return;
    fold(sums + thread - place, 1, job.grid.group.divisor, has_channel ? place : -1, job.grid.group.divisor);
  }
  if (has_channel) {
    const int64_t number = walk.n * job.shape.groups + group;
    const Sum total = job.measures ? sums[thread - place] : job.totals[number];
    Pass::finish(job.params, place == 0 && walk.chunk == 0 ? number : -1, channel, total);
    channels[thread] = channel;
  }
  __syncthreads();
  if (walk.steps) Pass::apply(job.params, walk, channels);
}

// A block takes one group of one image, a few channels at a time.
template <class Pass>
__global__ void __launch_bounds__(kMostThreads) merge_kernel(const Job<Pass> job) {
  using Sum = typename Pass::Sum;
  Sum* const shared = reinterpret_cast<Sum*>(shared_memory());
  const int size = job.grid.group.divisor, chunks = job.grid.chunks.divisor, threads = blockDim.x;
  const int n = blockIdx.x / static_cast<int>(job.shape.groups);
  const int first = static_cast<int>(blockIdx.x - n * job.shape.groups) * size;
  const int columns = lesser(size, threads), lanes = lesser(threads / columns, chunks);
  const int column = threadIdx.x / lanes, lane = threadIdx.x % lanes;
  Sum total = {};
  for (int base = 0; base < size; base += columns) {
    const int c = first + base + column;
    const bool exists = column < columns && base + column < size;
    const auto channel = exists && lane == 0 ? Pass::read(job.params, n, c) : typename Pass::Channel{};
    const Sum* const parts = job.parts + (n * job.shape.channels + c) * chunks;
    Sum sum = {};
    for (int chunk = lane; exists && chunk < chunks; chunk += 4 * lanes) {
      Sum some[4];
#pragma unroll
      for (int k = 0; k < 4; ++k) some[k] = chunk + k * lanes < chunks ? parts[chunk + k * lanes] : Sum{};
      sum = sum.merged(some[0].merged(some[1]).merged(some[2].merged(some[3])));
    }
    shared[threadIdx.x] = sum;
    fold(shared + threadIdx.x - lane, 1, lanes, exists ? lane : -1, lanes);
    if (exists && lane == 0) total = total.merged(Pass::for_group(job.params, n, c, channel, shared[threadIdx.x]));
    __syncthreads();
  }
  if (lane == 0 && column < columns) shared[column] = total;
  fold(shared, 1, columns, threadIdx.x, threads);
  if (threadIdx.x == 0) job.totals[blockIdx.x] = shared[0];
}

template <class Pass>
Status run_pass(const typename Pass::Params& params, const GroupShape& shape, const Tiling& tiling, void* workspace,
                bool applies, Stream stream) {
  using Sum = typename Pass::Sum;
  if (shape.channels * tiling.lanes > INT32_MAX / 2 || tiling.chunks > INT32_MAX / 2) return kTooLarge;
  const int64_t tiles = shape.batch * tiling.slabs * tiling.chunks;
  const int threads = round_up(greater(tiling.columns * tiling.lanes, tiling.width), kWarp);
  const size_t shared = (sizeof(typename Pass::Channel) + sizeof(Sum) * tiling.lanes) * tiling.width;
  Job<Pass> job = {params, shape, tiling, Grid(shape, tiling), Divider(tiling.width), nullptr, nullptr, true, applies};
  if (tiling.has_whole_groups) return launch(tile_kernel<Pass>, tiles, threads, shared, stream, job);
  job.totals = static_cast<Sum*>(workspace), job.parts = job.totals + shape.batch * shape.groups, job.applies = false;
  Status status = launch(tile_kernel<Pass>, tiles, threads, shared, stream, job);
  if (status) return status;
  const int64_t parts = job.grid.group.divisor * tiling.chunks;
  const int mergers = static_cast<int>(round_up(lesser(parts, int64_t{kMostThreads}), kWarp));
  status = launch(merge_kernel<Pass>, shape.batch * shape.groups, mergers, sizeof(Sum) * mergers, stream, job);
  if (status || !applies) return status;
  job.measures = false, job.applies = true;
  return launch(tile_kernel<Pass>, tiles, threads, shared, stream, job);
}

}  // namespace groups
}  // namespace fusedops
