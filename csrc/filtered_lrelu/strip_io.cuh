// How a warp of the tensor-core kernel reaches global memory. Rows move with lanes along them, a pair of pixels each,
// and pass through the warp's own shared memory to become fragments.
#pragma once

#include <type_traits>

#include "common/tile.cuh"
#include "filtered_lrelu/bands.cuh"

namespace fusedops {

template <class T>
constexpr bool kIsBrain = std::is_same_v<T, BFloat16>;

template <class T>
__device__ __forceinline__ uint32_t make_pair(float low, float high) {
  const float values[2] = {low, high};
  return pack<T, 1>(values).word[0];
}

// A value twice. The shuffle hides that the halves are equal, or ptxas keeps one and rebuilds the pair at every use.
template <class T>
__device__ __forceinline__ uint32_t make_twins(float value) {
  return __shfl_sync(kAllLanes, make_pair<T>(value, value), 0);
}

// Whether every even column starts an aligned word that lies within its row.
template <class T>
bool has_paired_rows(const Planes<T>& image) {
  const int64_t all = image.width | image.stride.h | image.stride.c | image.stride.n;
  return image.stride.w == 1 && all % 2 == 0 && reinterpret_cast<uintptr_t>(image.data) % 4 == 0;
}

#if FUSEDOPS_TENSOR_CORES

// Reads eight rows at a time, one batch ahead of their use.
template <class T, class C>
struct RowReader {
  using S = Strip<C>;
  static constexpr int kLoads = ceil_div(S::kInWords, kWarp);
  const Planes<T>& image;
  const T* next;
  int row, column;
  bool paired;
  // Staging computes pixel * scale + bias, and `blank` is the pixel for which that is zero. A `limit` of NaN is none.
  uint32_t scale, bias, blank, limit, ahead[8][kLoads];

  __device__ __forceinline__ RowReader(const Planes<T>& from, const T* plane, int top, int left, bool is_paired,
                                       float input_scale, float offset, bool make_finite)
      : image(from), row(top), column(left + threadIdx.x % kWarp * 2), paired(is_paired) {
    next = plane + (row * image.stride.h + column * image.stride.w);
    const T rounded = narrow<T>(offset * input_scale);
    scale = make_twins<T>(input_scale);
    bias = rounded.bits * 0x10001u;
    blank = narrow<T>(-widen(rounded) / input_scale).bits * 0x10001u;
    limit = !make_finite ? 0x7fff7fffu : kIsBrain<T> ? 0x7f7f7f7fu : 0x7bff7bffu;
  }

  // The height of the image under a column of this lane, which is zero beside the image.
  __device__ __forceinline__ unsigned height_at(int offset) const {
    const bool used = threadIdx.x % kWarp + offset / 2 < S::kInWords;
    return used && unsigned(column + offset) < unsigned(image.width) ? image.height : 0;
  }

  __device__ __forceinline__ void fetch() {
    if (!paired) return;
    const T* from = next;
#pragma unroll
    for (int i = 0; i < 8; ++i, from += image.stride.h) {
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        ahead[i][load] = blank;
        if (unsigned(row + i) < height_at(2 * kWarp * load)) {
          ahead[i][load] = __ldg(reinterpret_cast<const uint32_t*>(from) + kWarp * load);
        }
      }
    }
  }

  __device__ __forceinline__ void put(uint32_t* rows, int i, int load, uint32_t pixels) const {
    constexpr bool kBrain = kIsBrain<T>;
    const int word = threadIdx.x % kWarp + load * kWarp;
    const uint32_t value = pair_fma<kBrain>(pixels, scale, bias);
    // min and max of two NaNs is NaN, so a NaN limit changes nothing.
    const uint32_t limited = pair_min<kBrain>(pair_max<kBrain>(value, limit ^ 0x80008000u), limit);
    if (word < S::kInWords) rows[i * S::kInPitch + word] = limited;
  }

  // Puts eight rows into shared memory, and starts on the next eight.
  __device__ __forceinline__ void stage(uint32_t* rows) {
    __syncwarp();
    if (paired) {
#pragma unroll
      for (int i = 0; i < 8 * kLoads; ++i) put(rows, i / kLoads, i % kLoads, ahead[i / kLoads][i % kLoads]);
    } else {
      // Mostly a loop: unrolled, its addresses would take registers from the usual case.
#pragma unroll 2
      for (int item = 0; item < 8 * kLoads; ++item) {
        const int i = item % 8, offset = item / 8 * 2 * kWarp;
        const T* const from = next + (i * image.stride.h + offset * image.stride.w);
        const uint32_t low = unsigned(row + i) < height_at(offset) ? from[0].bits : blank & 0xffff;
        const uint32_t high = unsigned(row + i) < height_at(offset + 1) ? from[image.stride.w].bits : blank & 0xffff;
        put(rows, i, item / 8, low | high << 16);
      }
    }
    row += 8;
    next += 8 * image.stride.h;
    fetch();
    __syncwarp();
  }
};

// Writes the rows in [first, end) of a round's outputs, whose row 0 is `top`.
template <class T, class C>
__device__ __forceinline__ void write_rows(const Planes<T>& image, T* plane, int top, int left, int first, int end,
                                           bool paired, const uint32_t* rows) {
  using S = Strip<C>;
  const int lane = threadIdx.x % kWarp, column = left + 2 * lane;
  if (lane >= S::kWidth / 2 || unsigned(column) >= unsigned(image.width)) return;
  T* to = plane + (top * image.stride.h + column * image.stride.w);
  if (paired && top >= first && top + S::kRows <= end) {
#pragma unroll
    for (int i = 0; i < S::kRows; ++i, to += image.stride.h)
      *reinterpret_cast<uint32_t*>(to) = rows[i * S::kOutPitch + lane];
    return;
  }
#pragma unroll 1
  for (int i = greater(first - top, 0); i < lesser(end - top, int{S::kRows}); ++i) {
    const uint32_t pair = rows[i * S::kOutPitch + lane];
    T* const pixel = to + i * image.stride.h;
    pixel[0].bits = static_cast<uint16_t>(pair);
    if (column + 1 < image.width) pixel[image.stride.w].bits = static_cast<uint16_t>(pair >> 16);
  }
}

// The activation on a row of blocks, in pairs. Word i of a block holds fields i and i + 4 of the lane's cell.
template <class T, int kBlocks>
struct BlockActivation {
  static constexpr bool kBrain = kIsBrain<T>;
  static constexpr uint32_t kTopBits = 0x80008000u;  // Also -0, the addend that makes an fma a product.
  const Signs& signs;
  uint16_t* cells;  // This lane's, in the next row of blocks.
  int block_y, block_x, end_y, end_x;
  uint32_t slope, clamp, ahead[kBlocks];

  // Blocks from `owned_y` and `owned_x` on are written by the next strips.
  __device__ __forceinline__ BlockActivation(const Signs& all, int64_t plane, int top, int left, int owned_y,
                                             int owned_x, float leak, float limit)
      : signs(all), block_y(top), block_x(left), slope(make_twins<T>(leak)), clamp(make_twins<T>(limit)) {
    cells = plane_cells(signs, plane) + (block_offset(signs, top, left) + threadIdx.x % kWarp);
    end_y = signs.mode == SignMode::kWrite ? lesser(top + owned_y, signs.blocks_y) : signs.blocks_y;
    end_x = signs.mode == SignMode::kWrite ? lesser(left + owned_x, signs.blocks_x) : signs.blocks_x;
    if (signs.mode == SignMode::kRead) fetch();
  }

  __device__ __forceinline__ bool has(int block) const {
    return unsigned(block_y) < unsigned(end_y) && unsigned(block_x + block) < unsigned(end_x);
  }

  __device__ __forceinline__ void advance() { ++block_y, cells += signs.blocks_x * kWarp; }

  __device__ __forceinline__ void fetch() {
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) ahead[j] = has(j) ? __ldg(cells + j * kWarp) : 0;
    advance();
  }

  __device__ __forceinline__ uint32_t leak(uint32_t t) const {
    return pair_max_nan<kBrain>(t, pair_fma<kBrain>(t, slope, kTopBits));
  }
  __device__ __forceinline__ uint32_t clip(uint32_t v) const {
    return pair_min_nan<kBrain>(pair_max_nan<kBrain>(v, clamp ^ kTopBits), clamp);
  }

  __device__ __forceinline__ void apply(uint32_t (&v)[kBlocks][4]) {
    if (signs.mode == SignMode::kNone) {
#pragma unroll
      for (int i = 0; i < 4 * kBlocks; ++i) v[i / 4][i % 4] = clip(leak(v[i / 4][i % 4]));
    } else if (signs.mode == SignMode::kWrite) {
#pragma unroll
      for (int j = 0; j < kBlocks; ++j) {
        uint32_t states = 0;  // Gathered in the top byte of each half.
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint32_t leaked = leak(v[j][i]);
          // Magnitudes order as integers, so this sum carries into a top bit just where one exceeds the clamp.
          const uint32_t clipped = (leaked & ~kTopBits) + (~kTopBits - clamp);
          states = states >> 2 | (v[j][i] & kTopBits) | (clipped & kTopBits) >> 1;
          v[j][i] = clip(leaked);
        }
        if (has(j)) cells[j * kWarp] = static_cast<uint16_t>(__byte_perm(states, 0, 0x4431));
      }
      advance();
    } else {
      constexpr uint32_t one = kBrain ? 0x3f803f80u : 0x3c003c00u;
#pragma unroll
      for (int j = 0; j < kBlocks; ++j) {
        const uint32_t states = __byte_perm(ahead[j], 0, 0x1404);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint32_t negative = pair_sign_mask(states << (6 - 2 * i)),
                         clipped = pair_sign_mask(states << (7 - 2 * i));
          v[j][i] = pair_fma<kBrain>(v[j][i], (slope & negative) | (one & ~negative), kTopBits) & ~clipped;
        }
      }
      fetch();
    }
  }
};

#endif  // FUSEDOPS_TENSOR_CORES

}  // namespace fusedops
