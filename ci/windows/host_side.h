// What nvcc declares by itself, for clang's pass over the host side of a .cu file. That pass checks the kernels' bodies
// and generates no code for them, so declarations are enough. clang's own CUDA headers fit only some toolkits.
#pragma once

#pragma clang force_cuda_host_device begin
#include <cuda_runtime.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

void __syncwarp();
template <class T>
T __shfl_sync(unsigned, T, int);
template <class T>
T __shfl_xor_sync(unsigned, T, int);
int __all_sync(unsigned, int);
int __any_sync(unsigned, int);
template <class T>
T __ldg(const T*);
unsigned __umulhi(unsigned, unsigned);
unsigned __funnelshift_r(unsigned, unsigned, unsigned);
float __fdividef(float, float);
float __uint_as_float(unsigned);
unsigned __float_as_uint(float);
double __hiloint2double(int, int);
int __double2loint(double);
int __double2hiint(double);
size_t __cvta_generic_to_shared(const void*);
#pragma clang force_cuda_host_device end

// cuda_runtime.h has taken this for plain C++, and has defined these as nothing.
#undef __global__
#undef __device__
#undef __host__
#undef __shared__
#undef __noinline__
#undef __launch_bounds__
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __host__ __attribute__((host))
#define __shared__ __attribute__((shared))
#define __noinline__ __attribute__((noinline))
#define __launch_bounds__(...)

// cuda_runtime.h has this overload only for nvcc.
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, void (*kernel)()) {
  return cudaFuncGetAttributes(attributes, reinterpret_cast<const void*>(kernel));
}

extern const __device__ uint3 threadIdx, blockIdx, blockDim, gridDim;
