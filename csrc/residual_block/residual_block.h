// The passes that follow the two convolutions of a discriminator's residual block. With
// act(u) = clamp(gain * lrelu(u + bias[c])), where u is a convolution's result [N, channels, height, width]:
//   kBlur:          y = blur(act(x))          x is u, and y is one pixel higher and wider
//   kBlurGradient:  y = blur^T(x) * act'(u)   x is the gradient of kBlur's result
//   kSum:           y = act(x) + other        x is u
//   kGradient:      y = x * act'(u)
// The gradients know u only by its signs, two bits an element, so that a network need not keep it.
// `blur` is a convolution with a 4 x 4 filter, padded by 2. A clamp turns NaN into its lower limit.
#pragma once

#include "common/types.h"

namespace fusedops {

enum class BlockPass : int { kBlur = 0, kBlurGradient = 1, kSum = 2, kGradient = 3 };

// The images are dense, channels-last and 16-byte aligned, in float16 or float32. `channels` is a multiple of 8.
struct ResidualBlockParams {
  void* y;
  const void *x, *other;
  DType dtype;
  BlockPass pass;
  int batch, channels, height, width;
  const float *bias, *blur;  // `bias` may be null.
  float slope, gain, clamp;  // A negative clamp is none.
  int rows;                  // Of y, for each thread.
  // A gradient writes the bias's here, in shares, [N, strips, pairs of columns, channels]. It may be null.
  float* sums;
  // [N, height, width, channels / 8]. Bit c says that u + bias > 0, and bit 8 + c that the clamp acts. The other two
  // passes write them, unless this is null.
  uint16_t* signs;
};

Status residual_block(const ResidualBlockParams& params, Stream stream);

}  // namespace fusedops
