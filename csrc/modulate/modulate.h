// Prepares a modulated convolution, so that every image can share one set of weights. With w = weight_gain * weight:
//   d[n, o] = 1 / sqrt(eps + sum over (i, taps) of (w[o, i, tap] * styles[n, i])^2), or 1 without `demodulate`
//   y[n, o] = gain * input_gain * d[n, o] * convolution(x[n] * styles[n], w[o])
// This equals scales[n, o] * convolution(x[n] * unit_styles[n], weights[o]). Each weights[o] has the norm 1, and each
// unit_styles[n] has the largest magnitude 1, so that the convolution is safe in float16.
#pragma once

#include "common/types.h"

namespace fusedops {

enum class Arrangement : int {
  kShared = 0,  // weights is [O, size, size, I] in memory.
  // For a transposed 3 x 3 convolution with stride 2. weights is [2, 2, O, 2, 2, I]: an ordinary 2 x 2 convolution,
  // padded by 1, for each parity of the output's row and column.
  kUpsampling = 1,
  kPerImage = 2,  // For a size of 1. weights is [N, O, I] and holds every factor. There are no scales or unit styles.
  // For a size of 3. weights is [2, O, 3, 4, I]: a 3 x 4 convolution with the stride 2 along rows, which makes two
  // neighbouring pixels at once.
  kPairs = 3,
};

constexpr int kMaxModulatedInputs = 8192;  // A float for each must fit in shared memory.

// In the results, O is padded_outputs and I is padded_inputs, and the added entries are zeros. All is contiguous.
struct ModulateParams {
  void* weights;
  DType dtype;  // Of `weights`.
  float *scales, *unit_styles;
  const float *weight, *styles;  // [outputs, inputs, size, size] and [batch, inputs]
  const float* input_gain;       // One number, or null for 1.
  int batch, outputs, inputs, size, padded_outputs, padded_inputs;
  Arrangement arrangement;
  bool demodulate;
  float weight_gain, eps, gain;
};

// For the arrangement kShared. backward.cu has the formulas.
struct ModulateBackwardParams {
  float *d_styles, *d_weight;  // Laid out as `styles` and `weight`. d_weight may be null.
  float *squares, *pull;       // Scratch: [outputs, inputs] and [batch, outputs].
  ModulateParams forward;      // Its three results stand for their gradients, and are read. A null one is all zeros.
};

Status modulate(const ModulateParams& params, Stream stream);
Status modulate_backward(const ModulateBackwardParams& params, Stream stream);

}  // namespace fusedops
