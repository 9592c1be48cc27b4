// Stands in for the THC library's headers, which torch 1.11 removed. It has the parts that extensions commonly use.
#pragma once

#include <ATen/ATen.h>
#include <ATen/cuda/CUDAContext.h>
#include <TH/TH.h>
#include <THC/THCBlas.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>

#define THCudaCheck C10_CUDA_CHECK
#define THCState_getCurrentStream(state) at::cuda::getCurrentCUDAStream()
#define THCState_getCurrentBlasHandle(state) at::cuda::getCurrentCUDABlasHandle()
// at::globalContext().lazyInitCUDA() used to return the state, which nothing needs now.
#define lazyInitCUDA() hasCUDA() ? nullptr : nullptr

inline void* THCudaMalloc(THCState*, size_t bytes) { return c10::cuda::CUDACachingAllocator::raw_alloc(bytes); }
inline void THCudaFree(THCState*, void* memory) { c10::cuda::CUDACachingAllocator::raw_delete(memory); }

template <class T>
C10_HOST_DEVICE inline T THCCeilDiv(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
C10_HOST_DEVICE inline T THCRoundUp(T a, T b) {
  return THCCeilDiv(a, b) * b;
}
