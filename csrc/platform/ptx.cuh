// All inline PTX. tests/host replaces this header to run on the CPU.
// 16-bit floats are handled as bits, so the build needs no cuda_fp16.h and is deaf to torch's __CUDA_NO_HALF_* macros.
#pragma once

#include <stdint.h>

namespace fusedops {

__device__ __forceinline__ float half_to_float(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ __forceinline__ void half2_to_floats(uint32_t bits, float& low, float& high) {
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
      : "=f"(low), "=f"(high)
      : "r"(bits));
}

__device__ __forceinline__ uint32_t floats_to_half2(float low, float high) {
  uint32_t bits;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
#else
  asm("{.reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
      : "=r"(bits)
      : "f"(low), "f"(high));
#endif
  return bits;
}

// A byte address in shared memory. Kept in this form, it is converted once instead of at every copy.
#if __CUDA_ARCH__ >= 800
using SharedAddress = uint32_t;
__device__ __forceinline__ SharedAddress shared_address(void* at) { return uint32_t(__cvta_generic_to_shared(at)); }
#else
using SharedAddress = char*;
__device__ __forceinline__ SharedAddress shared_address(void* at) { return static_cast<char*>(at); }
#endif

// Copies 4 or 8 bytes from global to shared memory, or writes zeros there and reads nothing if not `valid`. From sm_80
// the copy holds no register and completes by wait_for_copies().
template <class T>
__device__ __forceinline__ void copy_async(SharedAddress shared, const T* global, bool valid) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared), "l"(global), "n"(int{sizeof(T)}),
               "r"(valid ? int{sizeof(T)} : 0)
               : "memory");
#else
  *reinterpret_cast<T*>(shared) = valid ? __ldg(global) : T(0);
#endif
}

__device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Whether floats_to_bfloat2_native exists on the architecture being compiled.
#define FUSEDOPS_NATIVE_BFLOAT16 (__CUDA_ARCH__ >= 800)

#if FUSEDOPS_NATIVE_BFLOAT16
__device__ __forceinline__ uint32_t floats_to_bfloat2_native(float low, float high) {
  uint32_t bits;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
  return bits;
}
#endif

}  // namespace fusedops
