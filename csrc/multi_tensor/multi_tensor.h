// One elementwise rule applied to lists of tensors, a few launches for hundreds of them. The rules' formulas are in
// fusedops/ops/multi_tensor/rules.py, whose fields are in the same order as here.
#pragma once

#include "common/types.h"

namespace fusedops {

// A number, or a float32 on the device so that it can change under a captured graph.
struct Scalar {
  float value;
  const float* device;
};

// Each struct names its lists. Those in brackets may be left out.
struct ScaleRule {  // x, out
  Scalar scale;
};

struct AxpbyRule {  // x, y, out
  Scalar a, b;
  bool check_x, check_y;
};

struct NormRule {  // x, [out]
  Scalar before, after;
  bool largest;
};

struct SgdRule {  // g, p, buffer, [p in low precision]
  Scalar lr, scale;
  float decay, momentum, dampening;
  bool nesterov, first_run, decay_last, round_step;
};

struct Moments {
  Scalar step;
  float beta1, beta2, beta3, eps, decay;
  bool bias_correction, decoupled;
};

struct AdamRule {  // g, p, m, v, [p in float32]
  Scalar lr, scale;
  bool write_gradient;
  Moments moments;
  bool maximize, follow_parameter;
};

struct AmsGradRule : AdamRule {};  // g, p, m, v, the largest v so far, [p in float32]

struct AdagradRule {  // g, p, h
  Scalar lr;
  float eps, decay;
  bool decoupled, maximize;
};

struct NovoGradRule {  // g, p, m
  Scalar lr;
  const float* norms;
  Moments moments;
};

struct LambRule {  // g, p, m, v, [update]
  Scalar scale, gradient_norm, max_norm;
  const float* decays;  // One per tensor, instead of moments.decay.
  Moments moments;
};

struct Trust {
  Scalar lr;
  const float *parameter_norms, *update_norms;  // Null for a ratio of 1.
};

struct TrustRule {  // p, update, [p in low precision]
  Trust trust;
};

struct LambFinishRule {  // p, m, v
  Trust trust;
  Moments moments;
};

// Elements that one block handles. A rule with norms needs two floats of workspace for each block.
constexpr int kChunk = 8192;

// Entry i is dense, in one memory order, in every list. No dtype is float64.
// The words are the numbers of lists and of entries, then for each entry its size and each tensor's address and dtype.
struct TensorLists {
  const int64_t* words;

  int lists() const { return static_cast<int>(words[0]); }
  int entries() const { return static_cast<int>(words[1]); }
  int64_t size_at(int64_t entry) const { return 2 + entry * (1 + 2 * lists()); }
  int64_t tensor_at(int64_t entry, int list) const { return size_at(entry) + 1 + 2 * list; }
};

template <class Rule>
struct MultiTensorParams {
  TensorLists tensors;
  int* flag;        // If not null, set to 1 when the rule meets a value that is not finite.
  const int* skip;  // If not null and not zero, nothing is written.
  // For rules with norms: [kinds of norm][tensors]. NormRule's are followed by the norm over all tensors.
  float *norms, *workspace;
  Rule rule;
};

template <class Rule>
Status multi_tensor(const MultiTensorParams<Rule>& params, Stream stream);

}  // namespace fusedops
