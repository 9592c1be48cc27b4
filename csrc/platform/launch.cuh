// The only place that launches a kernel or names shared memory. tests/host replaces this header to run on the CPU.
#pragma once

#include <cuda_runtime.h>

#include "common/types.h"

#define FUSEDOPS_NOINLINE __noinline__

namespace fusedops {

inline Status to_status(cudaError_t error) {
  if (error == cudaSuccess) return nullptr;
  cudaGetLastError();  // Clears it, so that it is not blamed on the next call.
  return cudaGetErrorString(error);
}

// Grids and blocks are one-dimensional: only a grid's x axis may pass 65,535.
template <class Params>
Status launch(void (*kernel)(Params), int64_t blocks, int threads, size_t shared_bytes, Stream stream, Params params) {
  if (blocks > INT32_MAX) return kTooLarge;
  void* arguments[] = {&params};
  return to_status(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), dim3(static_cast<unsigned>(blocks)),
                                    dim3(threads), arguments, shared_bytes, static_cast<cudaStream_t>(stream)));
}

// The block's `shared_bytes`, aligned to 16.
__device__ __forceinline__ char* shared_memory() {
  extern __shared__ uint4 storage[];
  return reinterpret_cast<char*>(storage);
}

}  // namespace fusedops
