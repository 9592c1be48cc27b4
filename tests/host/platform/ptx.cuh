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

inline float flushed(float value) { return fabsf(value) < 0x1p-126f ? copysignf(0.f, value) : value; }
inline float quick_exp2(float value) { return flushed(exp2f(flushed(value))); }
inline float quick_reciprocal(float value) { return flushed(1 / flushed(value)); }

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

inline uint32_t load_if(bool valid, const uint16_t* global, uint32_t value = 0) { return valid ? *global : value; }
inline uint32_t load_if(bool valid, const uint32_t* global, uint32_t otherwise) { return valid ? *global : otherwise; }

inline float power_of_two(float exponent) { return exponent < -126 ? 0.f : exp2f(exponent); }

#define FUSEDOPS_TENSOR_CORES 1

// These touch only registers, and are most of the tests' time when guarded.
#define UNGUARDED __attribute__((no_sanitize("kernel-address", "alignment"), noinline))

template <bool kBrain>
float element_of(uint32_t pair, int index) {
  const uint16_t bits = pair >> 16 * index;
  return kBrain ? __uint_as_float(uint32_t{bits} << 16) : half_to_float(bits);
}

template <bool kBrain, class Function, class... Pairs>
uint32_t for_both(Function function, Pairs... pairs) {
  uint32_t result = 0;
  for (int i = 0; i < 2; ++i) {
    const float value = function(element_of<kBrain>(pairs, i)...);
    const uint32_t bits = __float_as_uint(value);
    const uint32_t brain = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    result |= (kBrain ? brain : float_to_half(value)) << 16 * i;
  }
  return result;
}

#define PAIR_COMPARISON(name, expression)                                                \
  template <bool kBrain>                                                                 \
  uint32_t name(uint32_t first, uint32_t second) {                                       \
    return for_both<kBrain>([](float a, float b) { return expression; }, first, second); \
  }
PAIR_COMPARISON(pair_min, fminf(a, b))
PAIR_COMPARISON(pair_max, fmaxf(a, b))
PAIR_COMPARISON(pair_min_nan, a != a || b != b ? NAN : fminf(a, b))
PAIR_COMPARISON(pair_max_nan, a != a || b != b ? NAN : fmaxf(a, b))

template <bool kBrain>
uint32_t pair_fma(uint32_t first, uint32_t second, uint32_t third) {
  return for_both<kBrain>([](float a, float b, float c) { return fmaf(a, b, c); }, first, second, third);
}

template <bool kBrain>
uint32_t pair_margin(uint32_t limit, uint32_t value) {
  return for_both<kBrain>([](float a, float b) { return a == fabsf(b) || b != b ? 0.f : a - fabsf(b); }, limit, value);
}

inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t picks) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, picks >>= 4) {
    const uint32_t byte = (uint64_t{high} << 32 | low) >> 8 * (picks & 7) & 0xff;
    result |= (picks & 8 ? byte / 128 * 0xff : byte) << 8 * i;
  }
  return result;
}

template <bool kBrain>
UNGUARDED void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  float mine[12];
  for (int i = 0; i < 12; ++i) mine[i] = element_of<kBrain>(i < 8 ? a[i / 2] : i < 10 ? b0 : b1, i % 2);
  const char* const all = host::exchange(mine, sizeof mine);
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) {
    const int column = lane % 4 * 2 + i % 2;
    double sum = c[i];  // The hardware's partial sums are wider than float32 too.
    for (int k = 0; k < 16; ++k) {
      const float* const left = reinterpret_cast<const float*>(all + (lane / 4 * 4 + k % 8 / 2) * host::kSlotBytes);
      const float* const right = reinterpret_cast<const float*>(all + (column * 4 + k % 8 / 2) * host::kSlotBytes);
      sum += double{left[(i / 2 + k / 8 * 2) * 2 + k % 2]} * right[8 + k / 8 * 2 + k % 2];
    }
    c[i] = static_cast<float>(sum);
  }
}

inline void load_matrices(uint32_t (&words)[4], SharedAddress row) {
  const uint4 mine = *reinterpret_cast<const uint4*>(row);
  const char* const all = host::exchange(&mine, sizeof mine);
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) memcpy(&words[i], all + (8 * i + lane / 4) * host::kSlotBytes + lane % 4 * 4, 4);
}

}  // namespace fusedops
