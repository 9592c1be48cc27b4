// Stands in for csrc/platform/launch.cuh, and for the parts of CUDA C++ that the kernels use, on the host.
#pragma once

#include <math.h>
#include <string.h>

#include "common/types.h"
#include "machine.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define FUSEDOPS_NOINLINE

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

using host::blockDim;
using host::blockIdx;
using host::gridDim;
using host::threadIdx;

inline void __syncthreads() { host::block_barrier(); }
inline void __syncwarp() { host::exchange(nullptr, 0); }

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  memcpy(&value, host::exchange(&value, sizeof value) + lane % 32 * host::kSlotBytes, sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance);
}

inline bool __all_sync(unsigned, bool value) {
  const char* const votes = host::exchange(&value, sizeof value);
  for (int lane = 0; lane < 32; ++lane) value &= votes[lane * host::kSlotBytes];
  return value;
}

inline bool __any_sync(unsigned mask, bool value) { return !__all_sync(mask, !value); }

template <class T>
T __ldg(const T* from) {
  return *from;
}

inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }
inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t by) {
  return static_cast<uint32_t>((uint64_t{high} << 32 | low) >> (by & 31));
}
inline float __fdividef(float a, float b) { return a / b; }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline double __hiloint2double(uint32_t high, uint32_t low) {
  return __builtin_bit_cast(double, uint64_t{high} << 32 | low);
}
inline uint32_t __double2loint(double value) { return static_cast<uint32_t>(__builtin_bit_cast(uint64_t, value)); }
inline uint32_t __double2hiint(double value) { return __builtin_bit_cast(uint64_t, value) >> 32; }

namespace fusedops {

template <class Params>
Status launch(void (*kernel)(Params), int64_t blocks, int threads, size_t shared_bytes, Stream, Params params) {
  static_assert(sizeof(Params) <= 4096, "a GPU takes 4 KB of parameters");
  struct Call {
    void (*kernel)(Params);
    Params params;
  };
  const Call call = {kernel, params};
  const auto body = [](const void* data) {
    const Call& target = *static_cast<const Call*>(data);
    target.kernel(target.params);
  };
  return host::run_grid(body, &call, sizeof call, blocks, threads, shared_bytes);
}

// So few that small tests make blocks loop.
template <class Params>
int resident_blocks(void (*)(Params), int, size_t) {
  return 3;
}

inline char* shared_memory() { return host::shared_memory(); }

}  // namespace fusedops
