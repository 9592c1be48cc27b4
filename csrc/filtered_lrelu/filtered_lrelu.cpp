#include "filtered_lrelu/filtered_lrelu.h"

#include "filtered_lrelu/routes.h"

namespace fusedops {

Status filtered_lrelu(const FilteredLreluParams& params, Stream stream) {
  if (params.up == 1 && params.down == 1) return run_pointwise(params, stream);
  // The tensor-core kernel holds its scalars in 16 bits, and takes the larger of t and t * slope.
  const bool ordinary = params.gain >= 1.0 / 64 && params.gain <= 64 && params.slope >= 1.0 / 128 && params.slope <= 1;
  const bool narrow = params.dtype == DType::kFloat16 || params.dtype == DType::kBFloat16;
  return params.tensor_cores && narrow && ordinary ? run_on_tensor_cores(params, stream) : run_on_cores(params, stream);
}

}  // namespace fusedops
