// Inserts zeros, pads or crops, filters and subsamples every plane of an image:
//   y[i, j] = gain * sum over (a, c) of K[a, c] * Z[i * down_y + a - pad_y, j * down_x + c - pad_x]
// where Z is x with up - 1 zeros after each pixel, and K is the filter, reversed on both axes unless `flip`.
#pragma once

#include "common/types.h"

namespace fusedops {

// Neither image is empty. On each axis, size * up, the filter and the padding are all below 2^29 in magnitude.
struct Upfirdn2dParams {
  DType dtype;
  Image y, x;
  Filter filter;
  int up_x, up_y, down_x, down_y, pad_x, pad_y;
  bool flip;
  double gain;
};

Status upfirdn2d(const Upfirdn2dParams& params, Stream stream);

}  // namespace fusedops
