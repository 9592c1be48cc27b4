// The tensor-core kernel keeps its filters, and the values between its passes, in 16 bits. In float16 those can
// overflow although the result is finite. Every such overflow reaches an output as inf or NaN, so a warp that has
// written one works out those outputs again here: in float32, straight from the formula, and about 1,000 times slower.
#pragma once

#include "common/fir.cuh"
#include "common/tile.cuh"
#include "filtered_lrelu/signs.cuh"

namespace fusedops {

// Rows [top, bottom) and columns [left, right).
struct Rectangle {
  int top, bottom, left, right;
};

template <class T, class C>
struct ExactPlane {
  const Planes<T>& x;
  const T* pixels;
  const Taps<float>&up, &down;
  const LeakyClip<float>& activation;
  uint16_t* cells;
  float gain, bias;
  int pad_x, pad_y;

  // gain * T at one place of the upsampled image.
  __device__ __forceinline__ float upsampled(int row, int column) const {
    const int top = greater(floor_div(row - pad_y + C::kUp - 1, C::kUp), 0);
    const int left = greater(floor_div(column - pad_x + C::kUp - 1, C::kUp), 0);
    float sum = 0;
#pragma unroll 1
    for (int y = top, i = top * C::kUp + pad_y - row; y < x.height && i < up.filter.height; ++y, i += C::kUp) {
#pragma unroll 1
      for (int k = left, j = left * C::kUp + pad_x - column; k < x.width && j < up.filter.width; ++k, j += C::kUp) {
        sum += up.at(i, j) * (widen(pixels[y * x.stride.h + k * x.stride.w]) + bias);
      }
    }
    return gain * sum;
  }

  __device__ __forceinline__ float output(int row, int column) const {
    float sum = 0;
#pragma unroll 1
    for (int tap = 0; tap < down.filter.height * down.filter.width && sum == sum; ++tap) {
      const int i = tap / down.filter.width, j = tap % down.filter.width;
      const int y = row * C::kDown + i, k = column * C::kDown + j;
      const float value = upsampled(y, k);
      unsigned state;
      sum += down.at(i, j) * (activation.signs.mode == SignMode::kRead ? activation.replay(value, cells, y, k)
                                                                       : activation.apply(value, state));
    }
    return sum;
  }

  // Whether the input under the middle of this output's filters is inf or NaN. An image that is full of those, as after
  // a diverged step, then costs one more read and not a thousand.
  __device__ __forceinline__ bool has_bad_input(int row, int column) const {
    const int y = floor_div(row * C::kDown + (up.filter.height + down.filter.height) / 2 - 1 - pad_y, C::kUp);
    const int k = floor_div(column * C::kDown + (up.filter.width + down.filter.width) / 2 - 1 - pad_x, C::kUp);
    const bool inside = unsigned(y) < unsigned(x.height) && unsigned(k) < unsigned(x.width);
    return inside && !is_finite(widen(pixels[y * x.stride.h + k * x.stride.w]));
  }

  // The warp rewrites the outputs that are not finite. Returns whether this lane made one finite.
  __device__ __forceinline__ bool mend_outputs(const Planes<T>& y, T* plane, const Rectangle& area) const {
    bool mended = false;
#pragma unroll 1
    for (int row = area.top; row < area.bottom; ++row) {
#pragma unroll 1
      for (int column = area.left + threadIdx.x % kWarp; column < area.right; column += kWarp) {
        T& pixel = plane[row * y.stride.h + column * y.stride.w];
        if (is_finite(widen(pixel)) || (!is_finite(activation.nan_result) && has_bad_input(row, column))) continue;
        pixel = narrow<T>(output(row, column));
        mended |= is_finite(widen(pixel));
      }
    }
    return mended;
  }

  // The warp rewrites these blocks of saved states, which the same overflow may have spoilt.
  __device__ __forceinline__ void mend_signs(const Rectangle& blocks) const {
    const int lane = threadIdx.x % kWarp;
#pragma unroll 1
    for (int y = blocks.top; y < blocks.bottom; ++y) {
#pragma unroll 1
      for (int k = blocks.left; k < blocks.right; ++k) {
        unsigned cell = 0, state;
#pragma unroll 1
        for (int i = 0; i < 8; ++i) {
          activation.apply(
              upsampled(y * kBlock + lane / 4 * 2 + i % 2, k * kBlock + lane % 4 * 2 + i % 4 / 2 * 8 + i / 4), state);
          cell |= state << 2 * i;
        }
        cells[block_offset(activation.signs, y, k) + lane] = static_cast<uint16_t>(cell);
      }
    }
  }
};

}  // namespace fusedops
