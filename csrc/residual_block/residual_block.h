// The passes that follow the two convolutions of a discriminator's residual block. With
// act(u) = clamp(gain * lrelu(u + bias[c])), where u is a convolution's result [N, channels, height, width]:
//   kBlur:      y = blur(act(x))                 x is u, and y is one pixel higher and wider
//   kGradient:  y = blur^T(x) * act'(other)      x is the gradient of kBlur's result, and `other` is u
//   kSum:       y = act(x) + other               x is u
// `blur` is a convolution with a 4 x 4 filter, padded by 2. A clamp turns NaN into its lower limit.
#pragma once

#include "common/types.h"

namespace fusedops {

enum class BlockPass : int { kBlur = 0, kGradient = 1, kSum = 2 };

// The images are dense, channels-last and 16-byte aligned, in float16 or float32. `channels` is a multiple of 8.
struct ResidualBlockParams {
  void* y;
  const void *x, *other;
  DType dtype;
  BlockPass pass;
  int batch, channels, height, width;
  const float *bias, *blur;  // `bias` may be null. kSum has no blur.
  float slope, gain, clamp;  // A negative clamp is none.
  int rows;                  // Of y, for each thread.
  float* sums;               // For kGradient: the bias's gradient in shares, [N, strips, pairs of columns, channels].
};

Status residual_block(const ResidualBlockParams& params, Stream stream);

}  // namespace fusedops
