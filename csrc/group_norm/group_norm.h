// GroupNorm and an activation, over a dense [N, C, pixels] tensor. With E the mean over a group of one image:
//   u = x * scale + offset,  mean = E[u],  invstd = 1 / sqrt(E[(u - mean)^2] + eps),  h = (u - mean) * invstd
//   y = f(weight * h + bias) * mask * keep * gain
// With g = dy * dy_scale * dy_image_scale, which is the gradient of y / gain:
//   d = g * mask * keep * f',  a = d * weight,  du = invstd * (a - E[a] - h * E[a * h])
// The public op has only a weight and a bias. The rest lets a network's block keep its tensors in float16.
#pragma once

#include "bias_act/bias_act.h"
#include "common/types.h"

namespace fusedops {

// Every tensor of this shape has the same layout, and starts at a multiple of 16 bytes.
struct GroupShape {
  DType dtype;  // Of x. The arithmetic is in float64 for float64, and otherwise in float32.
  int64_t batch, channels, pixels, groups;
  bool channels_last;
  int processors;
};

// A number for each image and channel. If `data` is null, a factor is 1 and a term is 0.
struct Table {
  const void* data;
  DType dtype;
  int64_t image_stride, channel_stride;
};

struct Normalization {
  const void* x;
  GroupShape shape;
  Table scale, offset, weight, bias;
  const bool* mask;  // Dropout's, or null.
  Activation activation;
  double alpha, eps, keep;
};

struct GroupNormParams {
  void* y;
  DType y_dtype;     // That of x, or float16 for a float32 x whose channels are last and a multiple of 4.
  void* statistics;  // [N, groups, 2]: mean and invstd.
  void* workspace;   // Null if it needs no bytes.
  Table gain;
  Normalization norm;
};

struct GroupNormBackwardParams {
  void* du;
  void* sums;  // [2, N, C]: those of d and of d * h over the pixels.
  void* workspace;
  const void *statistics, *dy;
  // Both are that of x. For channels that are last and a multiple of 4, they may be float32 and float16.
  DType du_dtype, dy_dtype;
  Table dy_scale, dy_image_scale;
  Normalization norm;
};

Status group_norm(const GroupNormParams& params, Stream stream);
Status group_norm_backward(const GroupNormBackwardParams& params, Stream stream);
int64_t group_norm_workspace_bytes(const GroupShape& shape);

}  // namespace fusedops
