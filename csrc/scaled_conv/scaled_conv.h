// The passes round a 3 x 3 convolution whose operands are scaled to fit float16. fusedops/ops/scaled_conv.py has the
// argument. Images are dense, channels-last and 16-byte aligned, and their channels are a multiple of 4.
#pragma once

#include "group_norm/group_norm.h"

namespace fusedops {

// With size[i] = |first[i]| + |second[i]| for each of the convolution's inputs, and m[o] the largest |w * size| of a
// row:
//   scaled = w * size / m * weight_limit,  gains = input_limit / size,  scales = m / (weight_limit * input_limit)
// so that conv(x, w) = scales * conv(x * gains, scaled).
struct ScaleWeightsParams {
  void* scaled;  // Float16 [outputs, 3, 3, inputs].
  float *scales, *gains;
  const float *w, *first, *second;  // w is [outputs, inputs, 3, 3]. `second` may be null.
  int outputs, inputs;
  bool transposed;  // w is [inputs, outputs, 3, 3] instead, and its taps are reversed.
  float input_limit, weight_limit;
};

// y = (x * scale[c] * image_scale[n] + offset[c] + residual) * gain, followed by the channels of `tail`.
struct CombineParams {
  void* y;
  const void *x, *residual;
  DType y_dtype, x_dtype, residual_dtype;            // Float16 or float32.
  const float *tail, *scale, *image_scale, *offset;  // These and `residual` may be null.
  int64_t batch, pixels, channels, tail_channels;
  float gain;
};

struct ExtentsParams {
  float* extents;   // [2, N, C]: the sum of x over the pixels, and its largest finite magnitude.
  void* workspace;  // As for group_norm.
  const float* x;
  GroupShape shape;  // Each channel is a group.
};

Status scale_weights(const ScaleWeightsParams& params, Stream stream);
Status combine(const CombineParams& params, Stream stream);
Status extents(const ExtentsParams& params, Stream stream);

}  // namespace fusedops
