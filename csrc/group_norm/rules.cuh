// What both directions of group_norm do to the elements of a vector.
#pragma once

#include "bias_act/rules.cuh"
#include "group_norm/tiles.cuh"

namespace fusedops {
inline namespace groups {

template <int kCount>
using Mask = Vector<bool, kCount>;

template <int kCount>
__device__ __forceinline__ Mask<kCount> load_mask(const Normalization& norm, int64_t at) {
  return norm.mask ? Mask<kCount>::load(norm.mask, at) : Mask<kCount>{};
}

// As torch's dropout does, it multiplies, so that what is not finite stays so.
template <class R, int kCount>
__device__ __forceinline__ void drop(const Normalization& norm, const Mask<kCount>& mask, R (&values)[kCount]) {
  if (!norm.mask) return;
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] *= R(mask.item[i]);
}

// Replaces each value by f of it, or by f'. The activations that networks use are inlined.
template <bool kSlope, class R, int kCount>
__device__ __forceinline__ void activate_all(Activation activation, R alpha, R (&values)[kCount]) {
  const auto all = [&](Activation known) {
#pragma unroll
    for (R& t : values) t = kSlope ? differentiate(known, false, t, R(0), alpha) : activate(known, t, alpha);
  };
  if (activation == Activation::kSwish) return all(Activation::kSwish);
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
