#include <cuda_runtime.h>

#include "platform/device.h"
#include "platform/launch.cuh"

namespace fusedops {
inline namespace device_probe {

__global__ void probe_kernel() {}

}  // namespace device_probe

Status use_device(int device) {
  int current = -1;
  if (cudaGetDevice(&current) == cudaSuccess && current == device) return nullptr;
  return to_status(cudaSetDevice(device));
}

Status probe_device(int& architecture) {
  // Asking for attributes loads the code without a launch, so this is safe while a graph is being captured.
  cudaFuncAttributes attributes = {};
  const Status status = to_status(cudaFuncGetAttributes(&attributes, probe_kernel));
  architecture = attributes.ptxVersion;
  return status;
}

int driver_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

}  // namespace fusedops
