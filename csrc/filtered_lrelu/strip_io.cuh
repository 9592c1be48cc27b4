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

// A pair with `value` in both halves. The shuffle hides from ptxas that they are equal; otherwise it keeps one half and
// rebuilds the pair at every use.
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

// The address `rows` rows below `pixel`. With a 32-bit row size this is one multiply-add; a 64-bit stride would take
// two instructions of the integer pipe, which is the busier one.
template <class Word, class T>
__device__ __forceinline__ Word* word_below(const Planes<T>& image, const T* pixel, unsigned rows) {
  return reinterpret_cast<Word*>(reinterpret_cast<uintptr_t>(pixel) + uint64_t{rows} * image.row_bytes);
}

// Reads eight rows at a time, one batch ahead of their use. A lane's two pixels are one load if kPaired, or else two.
template <class T, class C, bool kPaired>
struct RowReader {
  using S = Strip<C>;
  static constexpr int kLoads = ceil_div(S::kInWords, kWarp);
  const Planes<T>& image;
  const T* next;
  int row, column;
  // Staging computes pixel * scale + bias, and `blank` is the pixel for which that is zero. A `limit` of NaN is none.
  uint32_t scale, bias, blank, limit, ahead[8][kLoads][kPaired ? 1 : 2];

  __device__ __forceinline__ RowReader(const Planes<T>& from, const T* plane, int top, int left, float input_scale,
                                       float offset, bool make_finite)
      : image(from), row(top), column(left + threadIdx.x % kWarp * 2) {
    next = plane + (row * image.stride.h + column * image.stride.w);
    const T rounded = narrow<T>(offset * input_scale);
    scale = make_twins<T>(input_scale);
    bias = rounded.bits * 0x10001u;
    blank = narrow<T>(-widen(rounded) / input_scale).bits * 0x10001u;
    limit = !make_finite ? 0x7fff7fffu : kIsBrain<T> ? 0x7f7f7f7fu : 0x7bff7bffu;
  }

  // The image's height if this lane's column plus `offset` lies on it, and otherwise 0, so that one comparison checks
  // both axes.
  __device__ __forceinline__ unsigned height_at(int offset) const {
    const bool used = threadIdx.x % kWarp + offset / 2 < S::kInWords;
    return used && unsigned(column + offset) < unsigned(image.width) ? image.height : 0;
  }

  // Keep this free of branches. Where two paths meet, ptxas copies the loaded registers, and so waits for them.
  __device__ __forceinline__ void fetch() {
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
#pragma unroll
      for (int half = 0; half < (kPaired ? 1 : 2); ++half) {
        const int offset = 2 * kWarp * load + half;
        const unsigned height = height_at(offset);
        const T* const from = next + offset * (kPaired ? 1 : image.stride.w);
        using Word = std::conditional_t<kPaired, uint32_t, uint16_t>;
#pragma unroll
        for (int i = 0; i < 8; ++i)
          ahead[i][load][half] = load_if(unsigned(row + i) < height, word_below<const Word>(image, from, i), blank);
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
#pragma unroll
    for (int i = 0; i < 8 * kLoads; ++i) {
      const auto& loaded = ahead[i / kLoads][i % kLoads];
      put(rows, i / kLoads, i % kLoads, kPaired ? loaded[0] : pick_bytes(loaded[0], loaded[!kPaired], 0x5410));
    }
    row += 8;
    next += 8 * image.stride.h;
    fetch();
    __syncwarp();
  }
};

// Writes the rows in [first, end) of a round's outputs, whose row 0 is `top`. In float16, `spoilt` becomes NaN if any
// output is not finite. A lane takes a pair of pixels if kPaired, or else two pixels a warp apart.
template <class T, class C, bool kPaired>
__device__ __forceinline__ void write_rows(const Planes<T>& image, T* plane, int top, int left, int first, int end,
                                           const uint32_t* rows, uint32_t& spoilt) {
  using S = Strip<C>;
  using Word = std::conditional_t<kPaired, uint32_t, uint16_t>;
  constexpr int kPixels = sizeof(Word) / 2, kWords = S::kWidth / kPixels;
#pragma unroll
  for (int part = 0; part < kWords; part += kWarp) {
    const int word = part + threadIdx.x % kWarp, column = left + word * kPixels;
    if (word >= kWords || unsigned(column) >= unsigned(image.width)) continue;
    const T* const to = plane + (top * image.stride.h + column * image.stride.w);
    const auto write = [&](int i) {
      const Word value = reinterpret_cast<const Word*>(rows + i * S::kOutPitch)[word];
      if constexpr (!kIsBrain<T>) spoilt = pair_fma<false>(value, 0, spoilt);
      *word_below<Word>(image, to, i) = value;
    };
    if (top >= first && top + S::kRows <= end) {
#pragma unroll
      for (int i = 0; i < S::kRows; ++i) write(i);
    } else {
#pragma unroll 1
      for (int i = greater(first - top, 0); i < lesser(end - top, int{S::kRows}); ++i) write(i);
    }
  }
}

// The signs of four halves, each as a byte of ones or of zeros.
__device__ __forceinline__ uint32_t sign_bytes(uint32_t low, uint32_t high) { return pick_bytes(low, high, 0xfdb9); }

// The activation on a row of blocks, in pairs. Word i of a block holds fields i and i + 4 of the lane's cell.
template <class T, int kBlocks, SignMode kMode>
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
    end_y = kMode == SignMode::kWrite ? lesser(top + owned_y, signs.blocks_y) : signs.blocks_y;
    end_x = kMode == SignMode::kWrite ? lesser(left + owned_x, signs.blocks_x) : signs.blocks_x;
    if (kMode == SignMode::kRead) fetch();
  }

  __device__ __forceinline__ bool has(int block) const {
    return unsigned(block_y) < unsigned(end_y) && unsigned(block_x + block) < unsigned(end_x);
  }

  __device__ __forceinline__ void advance() { ++block_y, cells += signs.blocks_x * kWarp; }

  __device__ __forceinline__ void fetch() {
#pragma unroll
    for (int j = 0; j < kBlocks; ++j) ahead[j] = load_if(has(j), cells + j * kWarp);
    advance();
  }

  __device__ __forceinline__ uint32_t leak(uint32_t t) const {
    return pair_max_nan<kBrain>(t, pair_fma<kBrain>(t, slope, kTopBits));
  }
  __device__ __forceinline__ uint32_t clip(uint32_t v) const {
    return pair_min_nan<kBrain>(pair_max_nan<kBrain>(v, clamp ^ kTopBits), clamp);
  }

  __device__ __forceinline__ void apply(uint32_t (&v)[kBlocks][4]) {
    if (kMode == SignMode::kNone) {
#pragma unroll
      for (int i = 0; i < 4 * kBlocks; ++i) v[i / 4][i % 4] = clip(leak(v[i / 4][i % 4]));
    } else if (kMode == SignMode::kWrite) {
#pragma unroll
      for (int j = 0; j < kBlocks; ++j) {
        uint32_t margin[4];  // Negative just where the magnitude exceeds the clamp.
        const uint32_t negative[2] = {sign_bytes(v[j][0], v[j][2]), sign_bytes(v[j][1], v[j][3])};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint32_t leaked = leak(v[j][i]);
          margin[i] = pair_margin<kBrain>(clamp, leaked);
          v[j][i] = clip(leaked);
        }
        const uint32_t states = (sign_bytes(margin[0], margin[2]) & 0x10100101u) | (negative[0] & 0x20200202u) |
                                (sign_bytes(margin[1], margin[3]) & 0x40400404u) | (negative[1] & 0x80800808u);
        if (has(j)) cells[j * kWarp] = static_cast<uint16_t>(states + (states >> 16));
      }
      advance();
    } else {
      // A state picks its factor from the halves 1, 0, slope, 0: two bytes, numbered by two nibbles.
      constexpr uint32_t one = kBrain ? 0x3f80u : 0x3c00u;
#pragma unroll
      for (int i = 0; i < 4 * kBlocks; ++i) {
        const uint32_t picks = (ahead[i / 4] >> i % 4 * 2 & 0x0303u) * 0x22u + 0x1010u;
        v[i / 4][i % 4] = pair_fma<kBrain>(v[i / 4][i % 4], pick_bytes(one, slope & 0xffffu, picks), kTopBits);
      }
      fetch();
    }
  }
};

#endif  // FUSEDOPS_TENSOR_CORES

}  // namespace fusedops
