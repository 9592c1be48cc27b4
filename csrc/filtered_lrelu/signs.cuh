// The states that a forward pass saves for the backward pass, also called signs, and the activation for one element.
// A state is two bits: whether the element was clipped, and whether it was negative.
//
// A block of 16 x 16 elements is 32 cells of 16 bits, in the order that tensor cores leave them: cell 4 r + q has rows
// 2 r and 2 r + 1 at columns 2 q, 2 q + 1, 2 q + 8 and 2 q + 9. So a warp moves a block with one access and no shuffle.
// Field i of a cell, its bits 2 i and 2 i + 1, is at row 2 r + i % 2 and column 2 q + i % 4 / 2 * 8 + i / 4.
#pragma once

#include "common/integer.cuh"
#include "common/numeric.cuh"
#include "filtered_lrelu/filtered_lrelu.h"

namespace fusedops {

constexpr int kBlock = 16;
constexpr unsigned kClipped = 1, kNegative = 2;

__device__ __forceinline__ uint16_t* plane_cells(const Signs& signs, int64_t plane) {
  return signs.cells + plane * signs.blocks_y * signs.blocks_x * kWarp;
}

__device__ __forceinline__ int64_t block_offset(const Signs& signs, int block_y, int block_x) {
  return (int64_t{block_y} * signs.blocks_x + block_x) * kWarp;
}

template <class R>
struct LeakyClip {
  R slope, clamp, nan_result;
  Signs signs;

  LeakyClip() = default;
  explicit LeakyClip(const FilteredLreluParams& params)
      : slope(static_cast<R>(params.slope)),
        clamp(static_cast<R>(params.clamp)),
        nan_result(params.keep_nan || params.clamp == INFINITY ? static_cast<R>(NAN) : -clamp),
        signs(params.signs) {}

  // `value` is gain * T. Here and in `replay`, compute both values and then select: nested conditionals compile to
  // branches.
  __device__ __forceinline__ R apply(R value, unsigned& state) const {
    const R sloped = slope == 0 ? R(0) : value * slope, leaked = value < 0 ? sloped : value;
    const unsigned side = value < 0 ? kNegative : 0;
    state = fabs(leaked) > clamp ? kClipped : side;
    const R clipped = fmin(fmax(leaked, -clamp), clamp);
    return leaked != leaked ? nan_result : clipped;
  }

  // The same element's derivative times `value`, from the states of its plane.
  __device__ __forceinline__ R replay(R value, const uint16_t* cells, int row, int column) const {
    const unsigned y = row + signs.offset_y, x = column + signs.offset_x;
    const bool inside = (y < unsigned(signs.blocks_y * kBlock)) & (x < unsigned(signs.blocks_x * kBlock));
    // The address is split into a row's part and a column's part, so that the compiler can hoist each out of a loop.
    const uint16_t* const line = cells + (block_offset(signs, y / kBlock, 0) + y % kBlock / 2 * 4);
    const unsigned cell = load_if(inside, line + (x / kBlock * kWarp + x % 8 / 2));
    const unsigned state = cell >> 2 * (x % 2 * 4 + x % kBlock / 8 * 2 + y % 2);
    const R sloped = value * (state & kNegative ? slope : R(1));
    return state & kClipped ? R(0) : sloped;
  }
};

// A power of two that keeps upsampling by these taps from ever enlarging a value, so that the first pass cannot
// overflow. The second pass divides it out again.
template <int kUp, int kTaps>
__device__ __forceinline__ float safe_scale(const float* taps) {
  float largest = 1e-30f;
#pragma unroll
  for (int phase = 0; phase < kUp; ++phase) {
    float sum = 0;
#pragma unroll
    for (int i = phase; i < kTaps; i += kUp) sum += fabsf(taps[i]);
    largest = fmaxf(largest, sum);
  }
  // The margin covers rounding the taps to 16 bits. For largest = m * 2^e with m in [1, 2), this is 2^-(e + 1).
  return __uint_as_float((253u << 23) - (__float_as_uint(largest * 1.01f) & 0x7f800000u));
}

}  // namespace fusedops
