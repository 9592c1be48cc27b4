// Inserts zeros, pads or crops, filters and subsamples every plane of an image:
//   y[i, j] = gain * sum over (a, c) of K[a, c] * Z[i * down_y + a - pad_y, j * down_x + c - pad_x]
// where Z is x with up - 1 zeros after each pixel, and K is the filter, reversed on both axes unless `flip`.
#pragma once

#include "common/types.h"

namespace fusedops {

// Neither image is empty. On each axis, size * up and the padding are below 2^29 in magnitude, the factors at most 256
// and the filter at most 1024.
struct Upfirdn2dParams {
  DType dtype;
  Image y, x;
  Filter filter;
  int up_x, up_y, down_x, down_y, pad_x, pad_y;
  bool flip;
  double gain;
  int processors;  // The GPU's multiprocessors.
};

Status upfirdn2d(const Upfirdn2dParams& params, Stream stream);

}  // namespace fusedops
