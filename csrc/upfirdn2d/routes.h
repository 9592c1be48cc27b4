// The kernels behind upfirdn2d. A tuned route returns false if it has no kernel for the call, and otherwise launches
// and sets `status`.
#pragma once

#include "upfirdn2d/upfirdn2d.h"

namespace fusedops {

bool try_channels_last(const Upfirdn2dParams& params, Stream stream, Status& status);
bool try_direct(const Upfirdn2dParams& params, Stream stream, Status& status);
bool try_interleaved(const Upfirdn2dParams& params, Stream stream, Status& status);
bool try_planar(const Upfirdn2dParams& params, Stream stream, Status& status);
Status run_direct(const Upfirdn2dParams& params, Stream stream);
Status run_general(const Upfirdn2dParams& params, Stream stream);

}  // namespace fusedops
