// CUDA 13's hints for managed memory take a location where they took a device's number. This is forced into a file that
// has failed for that reason.
#pragma once

#include <cuda_runtime_api.h>

inline cudaMemLocation fusedops_location_of(int device) {
  cudaMemLocation location{};
  location.type = device == cudaCpuDeviceId ? cudaMemLocationTypeHost : cudaMemLocationTypeDevice;
  location.id = device == cudaCpuDeviceId ? 0 : device;
  return location;
}

inline cudaError_t cudaMemPrefetchAsync(const void* memory, size_t bytes, int device, cudaStream_t stream = nullptr) {
  return cudaMemPrefetchAsync(memory, bytes, fusedops_location_of(device), 0, stream);
}

inline cudaError_t cudaMemAdvise(const void* memory, size_t bytes, cudaMemoryAdvise advice, int device) {
  return cudaMemAdvise(memory, bytes, advice, fusedops_location_of(device));
}
