// Bias, upsampling, leaky ReLU, clamp and downsampling in one launch. With U as in upfirdn2d.h:
//   T = U(x + bias, up_filter; up, pad, gain up^2),  V = clip(gain * T, times slope where negative),
//   y = U(V, down_filter; down).
// T and V never reach memory. The backward pass is the same op with each element's slope read from `signs`.
#pragma once

#include "common/types.h"

namespace fusedops {

enum class SignMode : int { kNone = 0, kWrite = 1, kRead = 2 };

// Two bits for each element of V, in blocks of 16 x 16 that signs.cuh lays out.
struct Signs {
  uint16_t* cells;  // [N, C, blocks_y, blocks_x, 32]
  SignMode mode;
  int blocks_y, blocks_x;
  // V[i, j] has the state at (i + offset_y, j + offset_x), and slope 1 outside the blocks. Zero when writing.
  int offset_x, offset_y;
};

// A filter whose factor is 1 is 1 x 1. If both are, y may be x itself. Otherwise all of this holds:
//   dtype is not float64, and the filters are float32;   (up, down) is (2, 2), (4, 2), (2, 4), (2, 1) or (1, 2);
//   a filter has at most eight taps per unit of its factor;
//   at most one that resamples is not separable, and then its factor is 2 and the other's is not 1.
// Neither image is empty, and sizes and offsets are below 2^29.
struct FilteredLreluParams {
  DType dtype;
  Image y, x;
  Filter up_filter, down_filter;
  const void* bias;  // Null counts as 0.
  bool bias_is_float32;
  Signs signs;
  int up, down, pad_x, pad_y;
  bool flip;
  double gain, slope;
  double clamp;       // Infinite for none. Ignored when reading signs.
  bool keep_nan;      // If false, a finite clamp makes the result finite whatever the input.
  bool tensor_cores;  // Whether the code that runs on this device was written for sm_80 or later.
  int processors;     // The GPU's multiprocessors.
};

Status filtered_lrelu(const FilteredLreluParams& params, Stream stream);

}  // namespace fusedops
