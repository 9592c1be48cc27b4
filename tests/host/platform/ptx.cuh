// Stands in for csrc/platform/ptx.cuh: each instruction as the PTX manual defines it.
#pragma once

#include "platform/launch.cuh"

// The arithmetic that older GPUs use in its place is the part that needs testing here.
#define FUSEDOPS_NATIVE_BFLOAT16 0

namespace fusedops {

inline float half_to_float(uint16_t bits) {
  const uint32_t sign = uint32_t{bits} >> 15 << 31, magnitude = uint32_t{bits} << 17 >> 4;
  if ((bits & 0x7c00) == 0x7c00) return __uint_as_float(sign | 0x7f800000u | magnitude);
  return __uint_as_float(sign | magnitude) * 0x1p112f;  // Moves the exponent's bias, subnormals included.
}

inline uint16_t float_to_half(float value) {
  const uint16_t sign = __float_as_uint(value) >> 31 << 15;
  const float magnitude = fabsf(value);
  if (value != value) return 0x7fff;
  if (magnitude >= 65520.f) return sign | 0x7c00;
  if (magnitude < 0x1p-14f) return sign | static_cast<uint16_t>(nearbyintf(magnitude * 0x1p24f));
  const uint32_t bits = __float_as_uint(magnitude) - (112u << 23);
  return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

inline void half2_to_floats(uint32_t bits, float& low, float& high) {
  low = half_to_float(bits & 0xffff);
  high = half_to_float(bits >> 16);
}

inline uint32_t floats_to_half2(float low, float high) {
  return float_to_half(low) | uint32_t{float_to_half(high)} << 16;
}

using SharedAddress = char*;
inline SharedAddress shared_address(void* at) { return static_cast<char*>(at); }

template <class T>
void copy_async(SharedAddress shared, const T* global, bool valid) {
  *reinterpret_cast<T*>(shared) = valid ? *global : T(0);
}

inline void wait_for_copies() {}

}  // namespace fusedops
