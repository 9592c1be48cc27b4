#include "upfirdn2d/upfirdn2d.h"

#include "upfirdn2d/routes.h"

namespace fusedops {

Status upfirdn2d(const Upfirdn2dParams& params, Stream stream) {
  // Tuned kernels pad a filter with zeros to their own size, and zero times inf is NaN. A single tap only moves
  // pixels, so it must not spread anything.
  const bool single_tap = params.filter.width == 1 && params.filter.height == 1;
  Status status = nullptr;
  if (!single_tap && (try_channels_last(params, stream, status) || try_planar(params, stream, status))) return status;
  return run_general(params, stream);
}

}  // namespace fusedops
