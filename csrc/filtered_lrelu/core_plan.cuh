// How the kernel in cores.cuh cuts planes into strips, and how many strips share a block.
#pragma once

#include "filtered_lrelu/signs.cuh"

namespace fusedops {
inline namespace cores {

struct StripPlan {
  struct Kernel {
    int down, reach, lag, max_threads;  // A multiprocessor holds twice max_threads.
  };

  int width = 0, height = 0, chunks = 0;  // Of a strip.
  int group = 0, slots = 0, threads = 0;  // A block has `slots` strips of `group` threads each.

  StripPlan(const Kernel& kernel, const Dims& size, int processors) {
    // A plane of several strips is cut at blocks of signs.
    const int step = kBlock / kernel.down;
    const auto part = [&](int total, int parts) { return parts > 1 ? round_up(ceil_div(total, parts), step) : total; };
    const int columns = static_cast<int>(size.w), rows = static_cast<int>(size.h);

    // First choose the width, and the strips in a block, with which a full multiprocessor covers the most columns.
    const int widest = ((kernel.max_threads - (kernel.reach - 1)) * 2 / kernel.down - kernel.lag) / step * step;
    const int fewest = ceil_div(columns, widest);
    float best = INFINITY;
    int resident = 0;
    for (int across = fewest; across < fewest + 3; ++across) {
      const int wide = part(columns, across);
      const int lanes = round_up(ceil_div((wide + kernel.lag) * kernel.down, 2) + kernel.reach - 1, kBlock / 2);
      for (int strips = 1; strips * lanes <= kernel.max_threads; ++strips) {
        const int block = round_up(strips * lanes, kWarp), held = 2 * kernel.max_threads / block;
        const float cost = ceil_div(columns, wide) * chunk_time(held * block) / (held * strips);
        if (cost < best) best = cost, width = wide, group = lanes, slots = strips, threads = block, resident = held;
      }
    }

    // Then the height. Each strip recomputes the filter's first rows, so tall strips waste less. Short strips give
    // enough blocks to fill the GPU, and its last wave.
    const int64_t per_band = ceil_div(columns, width) * size.c * size.n;
    best = INFINITY;
    // With no upsampling the kernel waits for memory, and many short blocks overlap their waits.
    const int tallest = kernel.reach == 1 ? 48 : 256;
    for (int down = ceil_div(rows, tallest);; down += 1 + down / 8) {
      const int high = part(rows, down), steps = ceil_div(high + kernel.lag, step);
      const int64_t each = ceil_div(per_band * ceil_div(rows, high), slots * greater(processors, 1));
      const int64_t waves = each / resident, rest = each % resident;
      const float cost =
          (steps + kStartChunks) * (waves * chunk_time(resident * threads) + (rest ? chunk_time(rest * threads) : 0));
      if (cost < best) best = cost, height = high, chunks = steps;
      if (high <= kBlock || waves >= kManyWaves) break;
    }
  }

 private:
  static constexpr int kManyWaves = 8;
  // What a strip costs before its first chunk: the weights, and filling the window.
  static constexpr int kStartChunks = 2;

  // An estimate of time, in no particular unit. Waiting for one chunk costs as much as the instructions of five warps.
  static float chunk_time(int64_t resident_threads) { return 5.f * kWarp + resident_threads; }
};

}  // namespace cores
}  // namespace fusedops
