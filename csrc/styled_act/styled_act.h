// All that a StyleGAN generator does between two convolutions, in one pass. For image n, channel c and pixel p:
//   v = clamp(gain * lrelu(x * scales[n, c] + noise[n, p] * noise_strength + bias[c]))
//   y = v * styles[n, c]
//   rgb[n, k, p] = clamp(rgb.gain * sum over c of v * rgb.weight[k, c] * rgb.styles[n, c] + rgb.bias[k]) + rgb.skip
// Every operand but x may be null, and is then left out. All but x and y are contiguous float32.
#pragma once

#include "common/types.h"

namespace fusedops {

// A dense [N, channels, height, width] tensor, 16-byte aligned and not float64. If it is channels-last, `channels` is a
// multiple of 8.
struct Features {
  void* data;
  DType dtype;
  int channels;
  bool channels_last;
};

// One row of factors for each image, `pitch` elements apart.
struct Factors {
  const float* data;
  int pitch;
};

constexpr int kMaxPlanes = 3;

struct ToRgb {
  float* image;  // [N, planes, height, width], like `skip`. Both are 16-byte aligned.
  const float *weight, *styles, *bias, *skip;
  int planes;  // At most kMaxPlanes.
  float gain, clamp;
};

// height * width is a multiple of 4 and below 2^28. Channels of x from `channels` on are ignored, and those of y are
// set to zero. A negative clamp is none.
struct StyledActParams {
  Features y, x;
  int batch, channels, height, width;
  // If not null, a 4 x 4 filter that x is convolved with first, padded by 1. Then x is the channels-last result of an
  // upsampling convolution, [N, height / 2 + 1, width / 2 + 1, 2, 2, x.channels] in memory, where the two axes of size
  // 2 are the parities of row and column. `width` is then a multiple of 4, and `height` of 2.
  const float* blur;
  Factors scales, styles;
  Factors noise;  // 16-byte aligned. Its pitch is 0 if the images share it.
  const float *noise_strength, *bias;
  float slope, gain, clamp;
  bool keep_nan;  // Otherwise a clamp turns NaN into its lower limit.
  ToRgb rgb;
};

// With du the gradient of lrelu's argument, dx = du * scales. The other gradients follow from these rows of sums over
// an image's pixels, for each channel: du * x, dy * v, du, du * noise, and with toRGB three more, d_image[k] * v. The
// pixels are shared out among `parts`, and the channels among `slices` of 32. The caller adds up the shares.
struct StyledActBackwardParams {
  void* dx;        // Like forward.x.
  float* sums;     // [N, parts, rows, 32 * slices]
  float* d_noise;  // Null, or [N, slices, height, width].
  int parts, slices;
  // Its y and rgb.image stand for their gradients, and are read. It has no blur, and toRGB has no bias, clamp or skip.
  StyledActParams forward;
};

constexpr int kTableColumns = 16;

// The gradient of the above, given one for dx, which is ddx, and one for each row of sums, which are the pulls. With m
// the slope of v in lrelu's argument, and R[k] the factor of v in plane k of the image:
//   a = m * (ddx * scales + pulls[0] * x + pulls[2] + pulls[3] * noise)
//   e = m * (dy * pulls[1] + the sum over k of d_image[k] * pulls[4 + k])
//   for x: du * pulls[0] + e * scales     for dy: a * styles + v * pulls[1]
//   for d_image[k]: the sum over the channels of a * R[k] + v * pulls[4 + k]
// Its ten rows of sums are: du * ddx + e * x, dy * a, e, e * noise, three of d_image[k] * a, and of d_image[k] * v.
struct StyledActSecondParams {
  void *for_x, *for_dy;  // Like forward.x and forward.y.
  float* sums;           // [N, parts, 10, 32 * slices]
  float* for_image;      // [N, slices, planes, height, width]
  const void* ddx;       // Null, or like forward.x.
  // [N, 32 * slices, kTableColumns]: scale, style, bias, R, and the pulls. It is zero past `channels`, and stands for
  // those operands of `forward`.
  const float* table;
  int parts, slices;
  StyledActParams forward;  // As above.
};

Status styled_act(const StyledActParams& params, Stream stream);
Status styled_act_backward(const StyledActBackwardParams& params, Stream stream);
Status styled_act_second(const StyledActSecondParams& params, Stream stream);

}  // namespace fusedops
