#include "filtered_lrelu/filtered_lrelu.h"

#include "filtered_lrelu/routes.h"

namespace fusedops {

Status filtered_lrelu(const FilteredLreluParams& params, Stream stream) {
  if (params.up == 1 && params.down == 1) return run_pointwise(params, stream);
  const auto within = [&](int taps) {
    const Filter &up = params.up_filter, &down = params.down_filter;
    return up.width <= taps * params.up && up.height <= taps * params.up && down.width <= taps * params.down &&
           down.height <= taps * params.down;
  };
  // The tensor-core kernel holds its scalars in 16 bits, and takes the larger of t and t * slope.
  const bool ordinary = params.gain >= 1.0 / 64 && params.gain <= 64 && params.slope >= 1.0 / 128 && params.slope <= 1;
  const bool narrow = params.dtype == DType::kFloat16 || params.dtype == DType::kBFloat16;
  // A value that has overflowed float16 is clipped. That is right only if the slope could not bring it within the
  // clamp.
  const bool clips_rightly =
      params.dtype != DType::kFloat16 || !is_clamped(params) || params.clamp <= 65504 * params.slope;
  const bool short_rows = params.x.stride.h < 1 << 26 && params.y.stride.h < 1 << 26;  // Their bytes count in 32 bits.
  if (params.tensor_cores && narrow && ordinary && clips_rightly && short_rows && params.up > 1 && params.down > 1 &&
      within(6)) {
    return run_on_tensor_cores(params, stream);
  }
  return (within(4) ? run_on_cores<4> : within(6) ? run_on_cores<6> : run_on_cores<8>)(params, stream);
}

}  // namespace fusedops
