// LayerNorm and RMSNorm over the rows of a contiguous [rows, width] matrix. With E the mean over a row:
//   mean = E[x] (0 for RMS),  invvar = 1 / sqrt(E[(x - mean)^2] + eps),  h = (x - mean) * invvar,  y = w * h + b
//   a = dy * w,  dx = invvar * (a - E[a] - h * E[a * h]) (no E[a] for RMS),  dw = sum of dy * h,  db = sum of dy
#pragma once

#include "common/types.h"

namespace fusedops {

struct Array {
  void* data;  // May be null for weights, biases and their gradients.
  DType dtype;
};

struct NormShape {
  int64_t rows, width;
  bool is_float64;  // Whether the arithmetic, `mean` and `invvar` are float64 instead of float32.
};

struct LayerNormParams {
  Array y, x, weight, bias;
  void *mean, *invvar;  // `mean` is null for RMS.
  NormShape shape;
  double eps;
};

// `dx` and `workspace` start at a multiple of 16 bytes.
struct LayerNormBackwardParams {
  Array dx, d_weight, d_bias, dy, z, weight, bias;
  const void *mean, *invvar;  // `mean` is null for RMS, and if z_is_output.
  void* workspace;            // layer_norm_workspace_bytes of scratch, if d_weight or d_bias is wanted.
  NormShape shape;
  double eps;
  bool rms;
  bool z_is_output;  // Then h = (z - b) / w, with w's magnitude raised to eps. Otherwise z is x.
};

Status layer_norm(const LayerNormParams& params, Stream stream);
int64_t layer_norm_workspace_bytes(const NormShape& shape);
Status layer_norm_backward(const LayerNormBackwardParams& params, Stream stream);

}  // namespace fusedops
