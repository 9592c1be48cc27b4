// Integer helpers for planning launches and decoding indices.
#pragma once

#include "platform/launch.cuh"

namespace fusedops {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

// What every architecture gives a block without opting in.
constexpr int kSharedLimit = 48 * 1024;

template <class A, class B>
__host__ __device__ constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
__host__ __device__ constexpr auto round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

// Rounds toward minus infinity; b > 0.
template <class I>
__host__ __device__ constexpr I floor_div(I a, I b) {
  return a >= 0 ? a / b : -ceil_div(-a, b);
}

template <class I>
__host__ __device__ constexpr I lesser(I a, I b) {
  return a < b ? a : b;
}

template <class I>
__host__ __device__ constexpr I greater(I a, I b) {
  return a > b ? a : b;
}

// The smallest part size that covers `total` in as few parts as `limit` would.
inline int even_part(int64_t total, int64_t limit) { return static_cast<int>(ceil_div(total, ceil_div(total, limit))); }

// Division by a launch constant in three instructions (Granlund and Montgomery, 1994). Both operands are below 2^31.
struct Divider {
  int divisor;
  uint32_t multiplier;
  int shift;

  Divider() = default;
  explicit Divider(int64_t by) : divisor(static_cast<int>(by)), shift(0) {
    while ((int64_t{1} << shift) < by) ++shift;
    multiplier = static_cast<uint32_t>((((uint64_t{1} << shift) - by) << 32) / by + 1);
  }

  __device__ __forceinline__ int quotient(int value) const { return (__umulhi(value, multiplier) + value) >> shift; }

  // Returns the remainder and leaves the quotient in `value`: peels the fastest axis off a flat index.
  __device__ __forceinline__ int peel(int& value) const {
    const int whole = value;
    value = quotient(whole);
    return whole - value * divisor;
  }
};

}  // namespace fusedops
