// What the binding asks of the CUDA runtime, apart from launches.
#pragma once

#include "common/types.h"

namespace fusedops {

// Makes `device` current for this thread. The previous one is never restored: that could create a context on a GPU
// that the user does not want touched. Python enters torch's device guard instead.
Status use_device(int device);

// Succeeds if the driver can run this binary's kernels on the current device. `architecture` is then what that code was
// written for (80 for sm_80), which is older than the device when it comes from PTX.
Status probe_device(int& architecture);

// The newest CUDA version that the driver supports, as 1000 * major + 10 * minor; 0 without a driver.
int driver_version();

}  // namespace fusedops
