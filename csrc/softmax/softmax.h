// Softmax over the rows of contiguous attention scores [batch, heads, queries, keys], and its gradient:
//   y = exp(scale * x) / (the row's sum of that),  dx = scale * y * (dy - the row's sum of y * dy)
// A key that is left out has y = 0, and a row in which every key is left out is all zeros.
#pragma once

#include "common/types.h"

namespace fusedops {

struct Scores {
  DType dtype;  // float16 or bfloat16.
  int64_t batch, heads, queries, keys;
  float scale;
  bool causal;  // Query q leaves out the keys after q. They may hold anything.
};

// In both structs, the tensors of scores start at a multiple of 16 bytes.
struct SoftmaxParams {
  void* y;
  const void* x;
  const uint8_t* mask;  // Null, or [batch or 1, 1, queries, keys]. Any value but 0 leaves that key out.
  bool mask_is_shared;  // By the whole batch.
  Scores scores;
};

struct SoftmaxBackwardParams {
  void* dx;
  const void *dy, *y;
  Scores scores;
};

Status softmax(const SoftmaxParams& params, Stream stream);
Status softmax_backward(const SoftmaxBackwardParams& params, Stream stream);

}  // namespace fusedops
