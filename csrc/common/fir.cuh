// Reading a filter, and which of its taps joins which input to which output.
#pragma once

#include "common/integer.cuh"
#include "common/numeric.cuh"

namespace fusedops {

// K as the formula uses it: flipped as asked, and zero past the filter's end.
template <class T>
struct Taps {
  Filter filter;
  bool flip;
  Real<T> gain;

  Taps() = default;
  Taps(const Filter& source, bool flipped, double scale)
      : filter(source), flip(flipped), gain(static_cast<Real<T>>(scale)) {}

  // One factor of a separable filter, without the gain.
  __device__ __forceinline__ Real<T> factor(int column, int64_t row_offset = 0) const {
    if (column >= filter.width) return 0;
    if (!filter.data) return 1;
    const int64_t index = row_offset + (flip ? column : filter.width - 1 - column) * filter.stride_x;
    return load_parameter<T>(filter.data, filter.is_float32, index);
  }

  // K[row, column], without the gain.
  __device__ __forceinline__ Real<T> at(int row, int column) const {
    if (row >= filter.height) return 0;
    if (filter.separable) return factor(row) * factor(column);
    return factor(column, (flip ? row : filter.height - 1 - row) * filter.stride_y);
  }
};

// One axis of a tuned kernel. Outputs are counted from one whose first tap falls on input 0, so that after unrolling
// every tap index is a constant.
template <int kUpFactor, int kDownFactor, int kTapCount>
struct Axis {
  static constexpr int kUp = kUpFactor, kDown = kDownFactor, kTaps = kTapCount;
  static_assert((kUp & (kUp - 1)) == 0 && (kUp == 1 || kDown == 1), "phase() knows no other factors");

  static bool accepts(int up, int down, int taps) { return up == kUp && down == kDown && taps <= kTaps; }

  // Counting starts this far before the image's output 0.
  static int phase(int pad) { return -pad & (kUp - 1); }
  // The input under the first tap of that output.
  static int first_input(int pad) { return -(phase(pad) + pad) / kUp; }

  static __host__ __device__ constexpr int inputs(int outputs) { return ((outputs - 1) * kDown + kTaps - 1) / kUp + 1; }
  static __host__ __device__ constexpr int advance(int outputs) { return outputs * kDown / kUp; }
  static __host__ __device__ constexpr int tap(int output, int input) { return input * kUp - output * kDown; }
  static __host__ __device__ constexpr bool joins(int output, int input) {
    return tap(output, input) >= 0 && tap(output, input) < kTaps;
  }
};

// Adds input row `row` to every output of a kRows x kColumns patch that it reaches. `weights` is [Y::kTaps][X::kTaps].
template <class X, class Y, int kRows, int kColumns>
__device__ __forceinline__ void add_row(float (&out)[kRows][kColumns], int row, const float* in, const float* weights) {
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (!Y::joins(i, row)) continue;
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
#pragma unroll
      for (int tap = -j * X::kDown & (X::kUp - 1); tap < X::kTaps; tap += X::kUp) {
        out[i][j] += weights[Y::tap(i, row) * X::kTaps + tap] * in[(j * X::kDown + tap) / X::kUp];
      }
    }
  }
}

// Copies kCount floats, a multiple of four, from aligned shared memory into registers.
template <int kCount>
__device__ __forceinline__ void read_weights(const float* shared, float (&weights)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    const Pack four = *reinterpret_cast<const Pack*>(shared + i);
    unpack<float>(four, weights + i);
  }
}

using Untouched = Axis<1, 1, 1>;

}  // namespace fusedops
