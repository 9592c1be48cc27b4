// y = clip(gain * f(x + bias), -clamp, clamp) and its first two derivatives, over dense tensors of one layout.
#pragma once

#include "common/types.h"

namespace fusedops {

// Numbered as NVIDIA's Python wrappers number them.
enum class Activation : int { kLinear = 1, kRelu, kLeakyRelu, kTanh, kSigmoid, kElu, kSelu, kSoftplus, kSwish };

// Element i of memory belongs to channel i / step % channels.
struct BiasActShape {
  DType dtype;
  int64_t count, channels, step;
};

struct BiasActFormula {
  Activation activation;
  // 0: the function of x.  1: x * gain * f'.  2: x * dy * gain * f''.
  int order;
  // What `ref` holds for the derivatives. The forward output: f is ref * ref_scale, and the bias is added to x.
  // Otherwise the forward input, and the bias is added to it.
  bool ref_is_output;
  double ref_scale, alpha, gain;
  // Negative for none. A derivative is zero unless the output's magnitude is below it.
  double clamp;
  // If false, a clamp turns NaN into -clamp, and relu turns it into 0.
  bool keep_nan;
};

struct BiasActParams {
  void* y;  // Aligned to 16 bytes.
  const void* x;
  const void* ref;   // Null counts as 0.
  const void* dy;    // Null counts as 1.
  const void* bias;  // Null counts as 0.
  bool bias_is_float32;
  void* sums;  // If not null, receives each channel's sum of y. Derivatives only.
  bool sums_are_float32;
  void* workspace;  // bias_act_workspace_bytes of scratch, if `sums` is given.
  BiasActShape shape;
  BiasActFormula formula;
  int processors;  // The GPU's multiprocessors.
};

int64_t bias_act_workspace_bytes(const BiasActShape& shape);

Status bias_act(const BiasActParams& params, Stream stream);

}  // namespace fusedops
