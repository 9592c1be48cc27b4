// What bias_act computes for one element. A rule maps (x, ref, dy, bias) to the result, and reads only its first
// kInputs tensors. linear, relu and lrelu are nearly all real use and get rules of their own.
#pragma once

#include "bias_act/bias_act.h"
#include "common/numeric.cuh"

namespace fusedops {

inline bool is_piecewise_linear(const BiasActFormula& formula) { return formula.activation <= Activation::kLeakyRelu; }

template <class R>
struct Clip {
  R low, high, nan_result;

  explicit Clip(const BiasActFormula& formula) {
    const bool clamped = formula.clamp >= 0, relu = formula.activation == Activation::kRelu;
    high = clamped ? static_cast<R>(formula.clamp) : static_cast<R>(INFINITY);
    low = -high;
    nan_result = formula.keep_nan || !(clamped || relu) ? static_cast<R>(NAN) : relu ? R(0) : low;
    // relu is a clip at zero; a slope of zero would turn -inf into NaN.
    if (relu) (formula.gain < 0 ? high : low) = 0;
  }

  __device__ __forceinline__ R operator()(R y) const { return y != y ? nan_result : fmin(fmax(y, low), high); }
};

template <class R>
struct PiecewiseForward {
  static constexpr int kInputs = 1;
  R gain, negative_gain;
  Clip<R> clip;

  explicit PiecewiseForward(const BiasActFormula& formula)
      : gain(static_cast<R>(formula.gain)),
        negative_gain(
            static_cast<R>(formula.gain * (formula.activation == Activation::kLeakyRelu ? formula.alpha : 1))),
        clip(formula) {}

  __device__ __forceinline__ R operator()(R x, R, R, R bias) const {
    const R t = x + bias;
    return clip(t * (t > 0 ? gain : negative_gain));
  }
};

// The first derivative, from the forward output.
template <class R>
struct PiecewiseGradient {
  static constexpr int kInputs = 2;
  PiecewiseForward<R> forward;
  R ref_scale, clamp;
  bool relu;

  explicit PiecewiseGradient(const BiasActFormula& formula)
      : forward(formula),
        ref_scale(static_cast<R>(formula.ref_scale)),
        clamp(static_cast<R>(formula.clamp)),
        relu(formula.activation == Activation::kRelu) {}

  __device__ __forceinline__ R operator()(R x, R y, R, R bias) const {
    const bool positive = y * ref_scale > 0;
    const bool flat = (clamp >= 0 && !(fabs(y) < clamp)) || (relu && !positive);
    return flat ? R(0) : (x + bias) * (positive ? forward.gain : forward.negative_gain);
  }
};

constexpr double kSeluScale = 1.0507009873554805, kSeluAlpha = 1.6732632423543772;

template <class R>
__device__ __forceinline__ R logistic(R t) {
  if constexpr (sizeof(R) == 4) {
    return __fdividef(1.f, 1.f + exp(-t));  // Two units in the last place, at a fifth of a division's cost.
  } else {
    return 1 / (1 + exp(-t));
  }
}

// No branch overflows for a large finite t.
template <class R>
__device__ __forceinline__ R activate(Activation activation, R t, R alpha) {
  switch (activation) {
    case Activation::kLinear:
      return t;
    case Activation::kRelu:
      return t < 0 ? R(0) : t;
    case Activation::kLeakyRelu:
      return t > 0 ? t : t * alpha;
    case Activation::kTanh:
      return tanh(t);
    case Activation::kSigmoid:
      return logistic(t);
    case Activation::kElu:
      return t >= 0 ? t : expm1(t);
    case Activation::kSelu:
      return R(kSeluScale) * (t >= 0 ? t : R(kSeluAlpha) * expm1(t));
    case Activation::kSoftplus:
      return fmax(t, R(0)) + log1p(exp(-fabs(t)));
    default:
      return t * logistic(t);
  }
}

// f' or f'' at t, where f is v. Only swish needs more of t than its sign.
template <class R>
__device__ __forceinline__ R differentiate(Activation activation, bool second, R t, R v, R alpha) {
  switch (activation) {
    case Activation::kLinear:
      return second ? R(0) : R(1);
    case Activation::kRelu:
      return second || !(t > 0) ? R(0) : R(1);
    case Activation::kLeakyRelu:
      return second ? R(0) : t > 0 ? R(1) : alpha;
    case Activation::kTanh:
      return (1 - v * v) * (second ? -2 * v : R(1));
    case Activation::kSigmoid:
      return v * (1 - v) * (second ? 1 - 2 * v : R(1));
    case Activation::kElu:
      return v >= 0 ? R(!second) : v + 1;
    case Activation::kSelu:
      return v >= 0 ? (second ? R(0) : R(kSeluScale)) : v + R(kSeluScale * kSeluAlpha);
    case Activation::kSoftplus: {
      const R s = -expm1(-v);
      return second ? s * (1 - s) : s;
    }
    default: {
      const R s = logistic(t);
      return second ? s * (1 - s) * (2 + t * (1 - 2 * s)) : s * (1 + t * (1 - s));
    }
  }
}

// These stay out of line: inlined for every element of every pack they would be most of the build's time.
template <class R>
__device__ FUSEDOPS_NOINLINE R call_activate(Activation activation, R t, R alpha) {
  return activate(activation, t, alpha);
}

template <class R>
struct Tangent {
  R value, slope;
};

// `ref` is the function's value if `is_value`, and otherwise its argument.
template <class R>
__device__ FUSEDOPS_NOINLINE Tangent<R> call_differentiate(Activation activation, bool second, bool is_value, R ref,
                                                           R alpha) {
  const auto tangent = [&](Activation known) {
    const R v = is_value ? ref : activate(known, ref, alpha);
    return Tangent<R>{v, differentiate(known, second, ref, v, alpha)};
  };
  // One switch selects the function and its derivative together, which halves the branches.
  switch (activation) {
    case Activation::kTanh:
      return tangent(Activation::kTanh);
    case Activation::kSigmoid:
      return tangent(Activation::kSigmoid);
    case Activation::kElu:
      return tangent(Activation::kElu);
    case Activation::kSelu:
      return tangent(Activation::kSelu);
    case Activation::kSoftplus:
      return tangent(Activation::kSoftplus);
    case Activation::kSwish:
      return tangent(Activation::kSwish);
    default:
      return tangent(activation);
  }
}

template <class R>
struct AnyForward {
  static constexpr int kInputs = 1;
  Activation activation;
  R alpha, gain;
  Clip<R> clip;

  explicit AnyForward(const BiasActFormula& formula)
      : activation(formula.activation),
        alpha(static_cast<R>(formula.alpha)),
        gain(static_cast<R>(formula.gain)),
        clip(formula) {}

  __device__ __forceinline__ R operator()(R x, R, R, R bias) const {
    return clip(gain * call_activate(activation, x + bias, alpha));
  }
};

template <class R>
struct AnyDerivative {
  static constexpr int kInputs = 3;
  AnyForward<R> forward;
  R ref_scale, clamp;
  bool second, ref_is_output;

  explicit AnyDerivative(const BiasActFormula& formula)
      : forward(formula),
        ref_scale(static_cast<R>(formula.ref_scale)),
        clamp(static_cast<R>(formula.clamp)),
        second(formula.order == 2),
        ref_is_output(formula.ref_is_output) {}

  __device__ __forceinline__ R operator()(R x, R ref, R dy, R bias) const {
    const R t = ref_is_output ? ref * ref_scale : ref + bias;
    const auto [v, slope] = call_differentiate(forward.activation, second, ref_is_output, t, forward.alpha);
    const R y = ref_is_output ? ref : v * forward.gain;
    return clamp >= 0 && !(fabs(y) < clamp) ? R(0) : (ref_is_output ? x + bias : x) * dy * forward.gain * slope;
  }
};

}  // namespace fusedops
