// How the forward and backward kernels lay threads over rows.
//
// A packed kernel holds a row in the registers of a group of threads, and so reads it once. It needs one 16-bit or
// float32 dtype and aligned rows that fit. Anything else gets a block per row, which reads the row again from the
// cache.
#pragma once

#include <initializer_list>
#include <type_traits>

#include "common/dynamic.cuh"
#include "common/reduce.cuh"
#include "layer_norm/layer_norm.h"

namespace fusedops {

constexpr int kMaxGroup = 512;

struct Groups {
  int threads, per_block;

  Groups(int64_t packs, int packs_per_thread)
      : threads(static_cast<int>(round_up(ceil_div(packs, packs_per_thread), kWarp))),
        per_block(greater(1, 128 / threads)) {}
};

// Calls body(T{}, packs per thread) and returns true if a packed kernel fits. Parameters may be float32 or T.
// A thread holds two packs of a row of up to `short_row` packs, and four of a longer one.
template <class Body>
bool try_packed(int64_t width, std::initializer_list<Array> matrices, std::initializer_list<Array> parameters,
                int short_row, Body body) {
  const DType dtype = matrices.begin()->dtype;
  const int64_t per_pack = dtype == DType::kFloat32 ? 4 : 8, packs = width / per_pack;
  bool fits = dtype != DType::kFloat64 && width % per_pack == 0 && packs <= 4 * kMaxGroup;
  for (const Array& array : matrices) fits &= array.dtype == dtype && is_pack_aligned(array.data);
  for (const Array& array : parameters) {
    fits &= !array.data || ((array.dtype == dtype || array.dtype == DType::kFloat32) && is_pack_aligned(array.data));
  }
  const auto with_packs = [&](auto element) {
    if (packs <= short_row) return body(element, std::integral_constant<int, 2>{});
    return body(element, std::integral_constant<int, 4>{});
  };
  if (fits && dtype == DType::kFloat16) with_packs(Half{});
  if (fits && dtype == DType::kBFloat16) with_packs(BFloat16{});
  if (fits && dtype == DType::kFloat32) with_packs(float{});
  return fits;
}

// The weights or biases that go with pack `index` of a row.
template <class T>
__device__ __forceinline__ void load_parameters(const Array& array, int index, float absent,
                                                float (&out)[kPerPack<T>]) {
  const Pack* const packs = static_cast<const Pack*>(array.data);
  if (!packs) {
#pragma unroll
    for (float& value : out) value = absent;
  } else if (array.dtype == DType::kFloat32) {
#pragma unroll
    for (int i = 0; i < kPerPack<T> / 4; ++i)
      unpack<float>(load_read_only(packs + index * (kPerPack<T> / 4) + i), out + 4 * i);
  } else {
    unpack<T>(load_read_only(packs + index), out);
  }
}

// The other kernels move kBatch elements at a time, so that the dtype is looked at once and the loads overlap.
constexpr int kBatch = 8;

inline int threads_for_row(int64_t width) {
  return static_cast<int>(lesser<int64_t>(round_up(ceil_div(width, kBatch), kWarp), kMaxGroup));
}

// The indices first, first + step, ..., of which the first `count` exist.
struct Batch {
  int64_t first, step;
  int count;

  __device__ __forceinline__ Batch shifted(int64_t by) const { return {first + by, step, count}; }

  template <class R>
  __device__ __forceinline__ void load(const Array& array, R absent, R (&out)[kBatch]) const {
#pragma unroll
    for (R& value : out) value = absent;
    if (!array.data) return;
    const auto load_all = [&](auto element) {
      const auto* from = static_cast<const decltype(element)*>(array.data) + first;
      decltype(element) loaded[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i, from += step) {
        if (i < count) loaded[i] = *from;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) out[i] = static_cast<R>(widen(loaded[i]));
    };
    with_storage<double>(array.dtype, load_all);  // Parameters may be wider than the arithmetic.
  }

  template <class R>
  __device__ __forceinline__ void store(const Array& array, const R (&in)[kBatch]) const {
    with_storage<double>(array.dtype, [&](auto element) {
      using T = decltype(element);
      T* to = static_cast<T*>(array.data) + first;
#pragma unroll
      for (int i = 0; i < kBatch; ++i, to += step) {
        if (i < count) *to = narrow<T>(static_cast<Real<T>>(in[i]));
      }
    });
  }
};

// Calls visit(batch) over the indices first, first + step, ... below `end`.
template <class Visit>
__device__ __forceinline__ void for_batches(int64_t first, int step, int64_t end, Visit visit) {
#pragma unroll 1
  for (; first < end; first += kBatch * step) {
    const int left = static_cast<int>(lesser<int64_t>(end - first, kBatch * step));
    int count = 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) count += i * step < left;
    visit(Batch{first, step, count});
  }
}

}  // namespace fusedops
