// Storage types, the type each is computed in, and 16-byte packs of them.
#pragma once

#include <math.h>

#include "platform/launch.cuh"
#include "platform/ptx.cuh"

namespace fusedops {

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

template <int kCount>
struct alignas(4 * kCount) Words {
  uint32_t word[kCount];
};

// The widest access a thread can make.
using Pack = Words<4>;

template <class T>
constexpr int kPerPack = sizeof(Pack) / sizeof(T);

// Per storage type: `Real`, the type of its arithmetic; `widen` and `narrow` for one element; `unpack` and `pack` for
// the kUnit elements that fill a whole number of words. Narrowing rounds to nearest, ties to even.
template <class T>
struct Codec;

template <>
struct Codec<Half> {
  using Real = float;
  static constexpr int kUnit = 2;
  static __device__ __forceinline__ float widen(Half value) { return half_to_float(value.bits); }
  static __device__ __forceinline__ Half narrow(float value) { return {uint16_t(floats_to_half2(value, 0.f))}; }
  static __device__ __forceinline__ void unpack(const uint32_t* in, float* out) {
    half2_to_floats(*in, out[0], out[1]);
  }
  static __device__ __forceinline__ void pack(const float* in, uint32_t* out) { *out = floats_to_half2(in[0], in[1]); }
};

template <>
struct Codec<BFloat16> {
  using Real = float;
  static constexpr int kUnit = 2;
  static __device__ __forceinline__ float widen(BFloat16 value) { return __uint_as_float(uint32_t{value.bits} << 16); }
  static __device__ __forceinline__ BFloat16 narrow(float value) {
#if FUSEDOPS_NATIVE_BFLOAT16
    return {uint16_t(floats_to_bfloat2_native(value, 0.f))};
#else
    const uint32_t bits = __float_as_uint(value);
    return {uint16_t(value != value ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16)};
#endif
  }
  static __device__ __forceinline__ void unpack(const uint32_t* in, float* out) {
    out[0] = __uint_as_float(*in << 16);
    out[1] = __uint_as_float(*in & 0xffff0000u);
  }
  static __device__ __forceinline__ void pack(const float* in, uint32_t* out) {
#if FUSEDOPS_NATIVE_BFLOAT16
    *out = floats_to_bfloat2_native(in[0], in[1]);
#else
    *out = narrow(in[0]).bits | uint32_t{narrow(in[1]).bits} << 16;
#endif
  }
};

template <>
struct Codec<float> {
  using Real = float;
  static constexpr int kUnit = 1;
  static __device__ __forceinline__ float widen(float value) { return value; }
  static __device__ __forceinline__ float narrow(float value) { return value; }
  static __device__ __forceinline__ void unpack(const uint32_t* in, float* out) { *out = __uint_as_float(*in); }
  static __device__ __forceinline__ void pack(const float* in, uint32_t* out) { *out = __float_as_uint(*in); }
};

template <>
struct Codec<double> {
  using Real = double;
  static constexpr int kUnit = 1;
  static __device__ __forceinline__ double widen(double value) { return value; }
  static __device__ __forceinline__ double narrow(double value) { return value; }
  static __device__ __forceinline__ void unpack(const uint32_t* in, double* out) {
    *out = __hiloint2double(in[1], in[0]);
  }
  static __device__ __forceinline__ void pack(const double* in, uint32_t* out) {
    out[0] = __double2loint(*in);
    out[1] = __double2hiint(*in);
  }
};

template <class T>
using Real = typename Codec<T>::Real;

template <class T>
__device__ __forceinline__ Real<T> widen(T value) {
  return Codec<T>::widen(value);
}

template <class T>
__device__ __forceinline__ T narrow(Real<T> value) {
  return Codec<T>::narrow(value);
}

template <class T, int kWords>
__device__ __forceinline__ void unpack(const Words<kWords>& in, Real<T>* out) {
#pragma unroll
  for (int i = 0; i < kWords * 4 / int{sizeof(T)}; i += Codec<T>::kUnit) {
    Codec<T>::unpack(in.word + i * sizeof(T) / 4, out + i);
  }
}

template <class T, int kWords = 4>
__device__ __forceinline__ Words<kWords> pack(const Real<T>* in) {
  Words<kWords> out;
#pragma unroll
  for (int i = 0; i < kWords * 4 / int{sizeof(T)}; i += Codec<T>::kUnit) {
    Codec<T>::pack(in + i, out.word + i * sizeof(T) / 4);
  }
  return out;
}

// For global memory that no thread of the launch writes.
__device__ __forceinline__ Pack load_read_only(const Pack* from) {
  const uint4 value = __ldg(reinterpret_cast<const uint4*>(from));
  return {{value.x, value.y, value.z, value.w}};
}

// Sixteen bytes of `low` then `high`, starting `bytes` into `low`.
template <class T>
__device__ __forceinline__ Pack shift_packs(const Pack& low, const Pack& high, int bytes) {
  uint32_t word[8];
#pragma unroll
  for (int i = 0; i < 4; ++i) word[i] = low.word[i], word[i + 4] = high.word[i];
#pragma unroll
  for (int i = 0; i < 6; ++i) word[i] = bytes & 8 ? word[i + 2] : word[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) word[i] = bytes & 4 ? word[i + 1] : word[i];
  Pack out;
#pragma unroll
  for (int i = 0; i < 4; ++i) out.word[i] = sizeof(T) == 2 ? __funnelshift_r(word[i], word[i + 1], bytes * 8) : word[i];
  return out;
}

// Builds a pack from elements `stride` apart. Only those in [first, last) are read; the others are zero.
template <class T>
__device__ __forceinline__ Pack gather(const T* from, int64_t stride = 1, int first = 0, int last = kPerPack<T>) {
  Pack out = {};
#pragma unroll
  for (int i = 0; i < kPerPack<T>; ++i) {
    if (i < first || i >= last) continue;
    if constexpr (sizeof(T) == 2) {
      out.word[i / 2] |= uint32_t{from[i * stride].bits} << (i % 2 * 16);
    } else {
      Codec<T>::pack(from + i * stride, out.word + i * sizeof(T) / 4);
    }
  }
  return out;
}

// Biases and filters are stored either as T or as float32.
template <class T>
__device__ __forceinline__ Real<T> load_parameter(const void* data, bool is_float32, int64_t index) {
  return is_float32 ? static_cast<const float*>(data)[index] : widen(static_cast<const T*>(data)[index]);
}

inline bool is_pack_aligned(const void* address) { return reinterpret_cast<uintptr_t>(address) % sizeof(Pack) == 0; }

// Calls `body` with a value of the storage type that `dtype` names.
template <class Body>
Status with_dtype(DType dtype, Body body) {
  switch (dtype) {
    case DType::kFloat16:
      return body(Half{});
    case DType::kBFloat16:
      return body(BFloat16{});
    case DType::kFloat32:
      return body(float{});
    case DType::kFloat64:
      return body(double{});
  }
  return "unknown dtype";
}

__device__ __forceinline__ bool is_finite(float value) { return fabsf(value) < INFINITY; }

}  // namespace fusedops
