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

// One instruction each, right to two units in the last place. They take and give zero for a subnormal number.
__device__ __forceinline__ float quick_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ __forceinline__ float quick_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

// A byte address in shared memory. Kept in this form, it is converted once instead of at every copy.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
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

// `value` unless `valid`. Written in C++, this becomes a branch around the address, and loads no longer overlap.
__device__ __forceinline__ uint32_t load_if(bool valid, const uint16_t* global, uint32_t value = 0) {
  asm("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.u16 %0, [%1];}"
      : "+r"(value)
      : "l"(global), "r"(int{valid}));
  return value;
}

__device__ __forceinline__ uint32_t load_if(bool valid, const uint32_t* global, uint32_t otherwise) {
  asm("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.u32 %0, [%1];}"
      : "+r"(otherwise)
      : "l"(global), "r"(int{valid}));
  return otherwise;
}

// Each nibble of `picks` names one of the eight bytes. With 8 added, it fills the byte with that one's top bit.
__device__ __forceinline__ uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t picks) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(picks));
  return result;
}

// Two to the power, in one instruction. A result that would be subnormal is 0.
__device__ __forceinline__ float power_of_two(float exponent) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
  return result;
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

// Whether the instructions below exist on the architecture being compiled. The host pass only needs to parse them.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#define FUSEDOPS_TENSOR_CORES 1

// Two 16-bit floats in a word: bfloat16 if kBrain, otherwise float16. min and max drop a NaN; their _nan forms keep it.
#define FUSEDOPS_PAIR_COMPARISON(name, instruction)                                               \
  template <bool kBrain>                                                                          \
  __device__ __forceinline__ uint32_t name(uint32_t a, uint32_t b) {                              \
    uint32_t result;                                                                              \
    if constexpr (kBrain) asm(instruction ".bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b)); \
    if constexpr (!kBrain) asm(instruction ".f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b)); \
    return result;                                                                                \
  }
FUSEDOPS_PAIR_COMPARISON(pair_min, "min")
FUSEDOPS_PAIR_COMPARISON(pair_max, "max")
FUSEDOPS_PAIR_COMPARISON(pair_min_nan, "min.NaN")
FUSEDOPS_PAIR_COMPARISON(pair_max_nan, "max.NaN")

template <bool kBrain>
__device__ __forceinline__ uint32_t pair_fma(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  if constexpr (kBrain) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  if constexpr (!kBrain) asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// limit - |value|
template <bool kBrain>
__device__ __forceinline__ uint32_t pair_margin(uint32_t limit, uint32_t value) {
  if constexpr (kBrain) asm("abs.bf16x2 %0, %0;" : "+r"(value));
  if constexpr (!kBrain) asm("abs.f16x2 %0, %0;" : "+r"(value));
  return pair_fma<kBrain>(value, kBrain ? 0xbf80bf80u : 0xbc00bc00u, limit);
}

// c[16 x 8] += a[16 x 16] * b[16 x 8], over the warp. With r = lane / 4 and q = 2 * (lane % 4), a lane holds
//   a: rows r, r + 8, r, r + 8 at the column pairs q, q, q + 8, q + 8;   b: the row pairs q and q + 8 of column r;
//   c: columns q and q + 1 of row r, then of row r + 8.
template <bool kBrain>
__device__ __forceinline__ void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define FUSEDOPS_MMA(type)                                                  \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
               ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])             \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kBrain) FUSEDOPS_MMA("bf16");
  if constexpr (!kBrain) FUSEDOPS_MMA("f16");
}

// Reads four 8 x 8 matrices of 16-bit values. Lane i gives the aligned address of row i % 8 of matrix i / 8, and gets
// word i % 4 of row i / 4 of each.
__device__ __forceinline__ void load_matrices(uint32_t (&words)[4], SharedAddress row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row)
               : "memory");
}
#else
#define FUSEDOPS_TENSOR_CORES 0
#endif

}  // namespace fusedops
