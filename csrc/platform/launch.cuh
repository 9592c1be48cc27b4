// The only place that launches a kernel or names shared memory. tests/host replaces this header to run on the CPU.
#pragma once

#include <cuda_runtime.h>

#include "common/types.h"

#define FUSEDOPS_NOINLINE __noinline__

namespace fusedops {

inline Status to_status(cudaError_t error) {
  if (error == cudaSuccess) return nullptr;
  cudaGetLastError();  // Clears it, so that it is not blamed on the next call.
  // Without a driver that suits it, CUDA 13's runtime for Windows has no texts. A null one would read as success.
  const char* const text = cudaGetErrorString(error);
  return text ? text : "the CUDA runtime has found no driver that it can use";
}

// Grids and blocks are one-dimensional: only a grid's x axis may pass 65,535.
template <class Params>
Status launch(void (*kernel)(Params), int64_t blocks, int threads, size_t shared_bytes, Stream stream, Params params) {
  if (blocks > INT32_MAX) return kTooLarge;
  void* arguments[] = {&params};
  return to_status(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), dim3(static_cast<unsigned>(blocks)),
                                    dim3(threads), arguments, shared_bytes, static_cast<cudaStream_t>(stream)));
}

// How many such blocks the current device runs at once, for kernels whose blocks loop over the work. At least 1.
template <class Params>
int resident_blocks(void (*kernel)(Params), int threads, size_t shared_bytes) {
  int device = 0, multiprocessors = 0, each = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device);
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, threads, shared_bytes);
  return each ? each * multiprocessors : 1;  // If these calls fail, so does the launch, which reports it.
}

// The block's `shared_bytes`, aligned to 16.
__device__ __forceinline__ char* shared_memory() {
  extern __shared__ uint4 storage[];
  return reinterpret_cast<char*>(storage);
}

}  // namespace fusedops
