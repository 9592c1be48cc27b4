// What both directions of group_norm do to the elements of a vector.
#pragma once

#include "bias_act/rules.cuh"
#include "group_norm/tiles.cuh"

namespace fusedops {
inline namespace groups {

// A byte for each element. It is one integer, since taking it apart would wait for the load.
template <int kCount>
using Mask = std::conditional_t<kCount == 1, uint8_t, uint32_t>;

template <int kCount>
__device__ __forceinline__ Mask<kCount> load_mask(const Normalization& norm, int64_t at) {
  return norm.mask ? *reinterpret_cast<const Mask<kCount>*>(norm.mask + at) : Mask<kCount>{};
}

// As torch's dropout does, it multiplies, so that what is not finite stays so.
template <class R, int kCount>
__device__ __forceinline__ void drop(const Normalization& norm, Mask<kCount> mask, R (&values)[kCount]) {
  if (!norm.mask) return;
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] *= mask >> 8 * i & 0xff ? R(1) : R(0);
}

// A third of the instructions of `logistic`, which would bound a pass over 16-bit elements. Rounding its exponent costs
// no more than rounding t has already.
template <class R>
__device__ __forceinline__ R quick_logistic(R t) {
  if constexpr (sizeof(R) == 4) {
    constexpr float kLog2E = 1.44269504f;
    return quick_reciprocal(1 + quick_exp2(-kLog2E * t));
  } else {
    return logistic(t);
  }
}

// Replaces each value by f of it, or by f'. The activations that networks use are inlined.
template <bool kSlope, class R, int kCount>
__device__ __forceinline__ void activate_all(Activation activation, R alpha, R (&values)[kCount]) {
  const auto all = [&](Activation known) {
#pragma unroll
    for (R& t : values) t = kSlope ? differentiate(known, false, t, R(0), alpha) : activate(known, t, alpha);
  };
  if (activation == Activation::kSwish) {
#pragma unroll
    for (R& t : values) {
      const R s = quick_logistic(t);
      t = kSlope ? s * (1 + t * (1 - s)) : t * s;
    }
    return;
  }
  if (activation == Activation::kLinear) return all(Activation::kLinear);
  if (activation == Activation::kRelu) return all(Activation::kRelu);
#pragma unroll
  for (R& t : values)
    t = kSlope ? call_differentiate(activation, false, false, t, alpha).slope : call_activate(activation, t, alpha);
}

// Calls `body` with a value of x's storage type, and with a std::integral_constant for the elements in an access.
template <class Body>
Status with_vector(const GroupShape& shape, const Tiling& tiling, Body body) {
  return with_dtype(shape.dtype, [&](auto element) {
    if constexpr (sizeof element < 8) {
      if (tiling.vector == kVector) return body(element, std::integral_constant<int, kVector>{});
    }
    return body(element, std::integral_constant<int, 1>{});
  });
}

}  // namespace groups
}  // namespace fusedops
