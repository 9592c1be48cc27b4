// What each rule does to one element of its lists. An Op is made once per thread, for one tensor.
#pragma once

#include "common/dynamic.cuh"
#include "multi_tensor/multi_tensor.h"

namespace fusedops {

__device__ __forceinline__ float value_of(const Scalar& scalar) {
  return scalar.device ? *scalar.device : scalar.value;
}

// The tensor that a block works on.
struct Entry {
  int index, lists;
  DType dtype[6];
};

template <int kListCount, int kNormCount = 0>
struct OpBase {
  static constexpr int kLists = kListCount, kNorms = kNormCount;
  unsigned reads, writes;  // A bit per list.
  bool bad = false;
  float sums[2] = {};
};

template <class Rule>
struct Op;

template <>
struct Op<ScaleRule> : OpBase<2> {
  float scale;
  __device__ Op(const ScaleRule& rule, const Entry&) : OpBase{0b01, 0b10}, scale(value_of(rule.scale)) {}
  __device__ __forceinline__ void operator()(float* v) {
    bad |= !is_finite(v[0]);
    v[1] = scale * v[0];
  }
};

template <>
struct Op<AxpbyRule> : OpBase<3> {
  const AxpbyRule& rule;
  float a, b;
  __device__ Op(const AxpbyRule& r, const Entry&) : OpBase{0b011, 0b100}, rule(r), a(value_of(r.a)), b(value_of(r.b)) {}
  __device__ __forceinline__ void operator()(float* v) {
    bad |= (rule.check_x && !is_finite(v[0])) || (rule.check_y && !is_finite(v[1]));
    v[2] = a * v[0] + b * v[1];
  }
};

template <>
struct Op<NormRule> : OpBase<2, 1> {
  float before, after;
  bool largest;
  __device__ Op(const NormRule& rule, const Entry&)
      : OpBase{0b01, 0b10}, before(value_of(rule.before)), after(value_of(rule.after)), largest(rule.largest) {}
  __device__ __forceinline__ void operator()(float* v) {
    const float x = before * v[0];
    sums[0] = largest ? fmaxf(sums[0], fabsf(x)) : sums[0] + x * x;
    v[1] = after * v[0];
  }
};

template <>
struct Op<SgdRule> : OpBase<4> {
  const SgdRule& rule;
  float lr, scale;
  DType step_dtype;
  __device__ Op(const SgdRule& r, const Entry& entry)
      : OpBase{r.momentum != 0 && !r.first_run ? 0b0111u : 0b0011u, r.momentum != 0 ? 0b1110u : 0b1010u},
        rule(r),
        lr(value_of(r.lr)),
        scale(value_of(r.scale)),
        step_dtype(r.round_step ? entry.dtype[1] : DType::kFloat32) {}
  __device__ __forceinline__ void operator()(float* v) {
    float d = scale * v[0];
    if (!rule.decay_last && rule.decay != 0) d += rule.decay * v[1];
    if (rule.momentum != 0) {
      v[2] = rule.first_run ? d : rule.momentum * v[2] + (1 - rule.dampening) * d;
      d = rule.nesterov ? d + rule.momentum * v[2] : v[2];
    }
    if (rule.decay_last && rule.decay != 0) d += rule.decay * v[1];
    v[3] = v[1] += round_to(step_dtype, -lr * d);
  }
};

// The running averages that Adam, NovoGrad and LAMB share.
struct Averages {
  const Moments& rule;
  float decay, unbias1, unbias2;

  __device__ explicit Averages(const Moments& moments) : rule(moments), decay(moments.decay) {
    const float step = value_of(rule.step);
    unbias1 = rule.bias_correction ? -1 / expm1f(step * logf(rule.beta1)) : 1.f;
    unbias2 = rule.bias_correction ? -1 / expm1f(step * logf(rule.beta2)) : 1.f;
  }
  __device__ __forceinline__ void advance(float g, float p, float& m, float& v) const {
    if (!rule.decoupled) g += decay * p;
    m = rule.beta1 * m + rule.beta3 * g;
    v = rule.beta2 * v + (1 - rule.beta2) * g * g;
  }
  __device__ __forceinline__ float update(float p, float m, float v) const {
    return __fdividef(m * unbias1, sqrtf(v * unbias2) + rule.eps) + (rule.decoupled ? decay * p : 0.f);
  }
};

// The master weights are the list kMaster, if they are given. AMSGrad has one more list before them.
template <int kMaster>
struct AdamOp : OpBase<kMaster + 1> {
  Averages averages;
  float lr, scale, sign;
  bool has_master, follows;
  DType dtype;
  __device__ AdamOp(const AdamRule& rule, const Entry& entry)
      : averages(rule.moments),
        lr(value_of(rule.lr)),
        scale(value_of(rule.scale)),
        sign(rule.maximize ? -1.f : 1.f),
        has_master(entry.lists > kMaster),
        follows(rule.follow_parameter),
        dtype(entry.dtype[1]) {
    this->reads = has_master && !follows ? ~0b10u : ~0u;
    this->writes = ~1u | rule.write_gradient;
  }
  __device__ __forceinline__ void operator()(float* v) {
    const bool overwritten = follows && round_to(dtype, v[kMaster]) != v[1];
    const float p = has_master && !overwritten ? v[kMaster] : v[1];
    v[0] *= scale;
    averages.advance(sign * v[0], p, v[2], v[3]);
    if constexpr (kMaster == 5) v[4] = v[4] >= v[3] || v[4] != v[4] ? v[4] : v[3];  // Like torch, it keeps a NaN.
    v[1] = v[kMaster] = p - lr * averages.update(p, v[2], v[kMaster - 1]);
  }
};

template <>
struct Op<AdamRule> : AdamOp<4> {
  using AdamOp::AdamOp;
};

template <>
struct Op<AmsGradRule> : AdamOp<5> {
  using AdamOp::AdamOp;
};

template <>
struct Op<AdagradRule> : OpBase<3> {
  const AdagradRule& rule;
  float lr;
  __device__ Op(const AdagradRule& r, const Entry&) : OpBase{0b111, 0b110}, rule(r), lr(value_of(r.lr)) {}
  __device__ __forceinline__ void operator()(float* v) {
    const float decayed = rule.decay * v[1], g = (rule.maximize ? -v[0] : v[0]) + (rule.decoupled ? 0.f : decayed);
    v[2] += g * g;
    v[1] -= lr * (__fdividef(g, sqrtf(v[2]) + rule.eps) + (rule.decoupled ? decayed : 0.f));
  }
};

template <>
struct Op<NovoGradRule> : OpBase<3> {
  Averages averages;
  float lr, inverse;
  __device__ Op(const NovoGradRule& rule, const Entry& entry)
      : OpBase{0b111, 0b110},
        averages(rule.moments),
        lr(value_of(rule.lr)),
        inverse(1 / (rule.norms[entry.index] * sqrtf(averages.unbias2) + rule.moments.eps)) {}
  __device__ __forceinline__ void operator()(float* v) {
    const Moments& rule = averages.rule;
    const float decayed = rule.decay * v[1];
    v[2] = rule.beta1 * v[2] + rule.beta3 * (rule.decoupled ? v[0] : v[0] * inverse + decayed);
    v[1] -= lr * (rule.decoupled ? v[2] * averages.unbias1 * inverse + decayed : v[2] * averages.unbias1);
  }
};

template <>
struct Op<LambRule> : OpBase<5, 2> {
  Averages averages;
  float scale;
  DType update_dtype;
  __device__ Op(const LambRule& rule, const Entry& entry)
      : OpBase{0b01111, 0b11100}, averages(rule.moments), update_dtype(entry.dtype[4]) {
    const float norm = value_of(rule.gradient_norm), limit = value_of(rule.max_norm);
    scale = value_of(rule.scale) * (norm > limit ? limit / norm : 1.f);
    if (rule.decays) averages.decay = rule.decays[entry.index];
  }
  __device__ __forceinline__ void operator()(float* v) {
    averages.advance(v[0] * scale, v[1], v[2], v[3]);
    v[4] = round_to(update_dtype, averages.update(v[1], v[2], v[3]));
    sums[0] += v[1] * v[1];
    sums[1] += v[4] * v[4];
  }
};

__device__ __forceinline__ float trusted_rate(const Trust& trust, int index) {
  if (!trust.parameter_norms) return value_of(trust.lr);
  const float parameter = trust.parameter_norms[index], update = trust.update_norms[index];
  return value_of(trust.lr) * (parameter != 0 && update != 0 ? parameter / update : 1.f);
}

template <>
struct Op<TrustRule> : OpBase<3> {
  float rate;
  __device__ Op(const TrustRule& rule, const Entry& entry)
      : OpBase{0b011, 0b101}, rate(trusted_rate(rule.trust, entry.index)) {}
  __device__ __forceinline__ void operator()(float* v) { v[2] = v[0] -= rate * v[1]; }
};

template <>
struct Op<LambFinishRule> : OpBase<3> {
  Averages averages;
  float rate;
  __device__ Op(const LambFinishRule& rule, const Entry& entry)
      : OpBase{0b111, 0b001}, averages(rule.moments), rate(trusted_rate(rule.trust, entry.index)) {}
  __device__ __forceinline__ void operator()(float* v) { v[0] -= rate * averages.update(v[0], v[1], v[2]); }
};

}  // namespace fusedops
