// What the tuned upfirdn2d kernels share.
#pragma once

#include "common/fir.cuh"
#include "upfirdn2d/upfirdn2d.h"

namespace fusedops {

template <class X, class Y>
bool axes_accept(const Upfirdn2dParams& params) {
  return X::accepts(params.up_x, params.down_x, params.filter.width) &&
         Y::accepts(params.up_y, params.down_y, params.filter.height);
}

template <class T>
bool has_packed_pixels(const Image& image) {
  return image.stride.c == 1 && is_pack_aligned(image.data) &&
         (image.size.c | image.stride.w | image.stride.h | image.stride.n) % kPerPack<T> == 0;
}

// Tuned kernels exist for the types that are computed in float32. Returns what `body` returns, or false for float64.
template <class Body>
bool with_tuned_dtype(DType dtype, Body body) {
  if (dtype == DType::kFloat16) return body(Half{});
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  return dtype == DType::kFloat32 && body(float{});
}

using Same4 = Axis<1, 1, 4>;
using Up4 = Axis<2, 1, 4>;
using Down4 = Axis<1, 2, 4>;
using Up12 = Axis<2, 1, 12>;
using Down12 = Axis<1, 2, 12>;

}  // namespace fusedops
