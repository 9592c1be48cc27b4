// How the forward and backward kernels lay threads over rows.
//
// A packed kernel holds a row in the registers of a group of threads, and so reads it once. It needs one 16-bit or
// float32 dtype and rows that fit. Anything else gets a block per row, which reads the row again from the
// cache.
#pragma once

#include <initializer_list>

#include "common/dynamic.cuh"
#include "common/reduce.cuh"
#include "layer_norm/layer_norm.h"

namespace fusedops {

constexpr int kMaxGroup = 512;

// Which elements of a row make up the pack that a thread holds. In an aligned row they are neighbours. Otherwise they
// are a warp apart, so that a warp's lanes still read and write neighbours.
template <class Element, int kPackCount, bool kIsAligned>
struct Packing {
  using T = Element;
  static constexpr int kPacks = kPackCount, kCount = kPerPack<T>, kStep = kIsAligned ? 1 : kWarp;
  static constexpr bool kAligned = kIsAligned;
  int index, width;

  static int64_t packs_in(int64_t width) { return ceil_div(width, kCount * kStep) * kStep; }

  __device__ __forceinline__ int first() const { return (index & -kStep) * kCount + (index & (kStep - 1)); }
  __device__ __forceinline__ bool exists() const { return kAligned ? index < width / kCount : first() < width; }
  // For a pack that exists. The elements that it lacks are read as zeros.
  __device__ __forceinline__ bool has(int element) const { return kAligned || element * kStep < width - first(); }

  // `part` counts the packs of S that it takes to hold as many elements.
  template <class S>
  __device__ __forceinline__ Pack load(const S* row, int part = 0) const {
    if constexpr (kAligned) {
      return load_read_only(reinterpret_cast<const Pack*>(row) + index * (kCount / kPerPack<S>)+part);
    } else {
      const int start = first() + part * kPerPack<S> * kStep;
      return gather(row + start, kStep, 0, ceil_div(width - start, kStep));
    }
  }

  template <class S>
  __device__ __forceinline__ void store(S* row, const float (&values)[kCount]) const {
#pragma unroll
    for (int e = 0; e < kCount; e += kAligned ? kPerPack<S> : 1) {
      if constexpr (kAligned)
        reinterpret_cast<Pack*>(row)[index * (kCount / kPerPack<S>)+e / kPerPack<S>] = pack<S>(values + e);
      if (!kAligned && has(e)) (row + first())[e * kStep] = narrow<S>(values[e]);
    }
  }

  __device__ __forceinline__ void load_parameters(const Array& array, float absent, float (&out)[kCount]) const {
    if (!array.data) {
#pragma unroll
      for (float& value : out) value = absent;
    } else if (array.dtype == DType::kFloat32) {
#pragma unroll
      for (int i = 0; i < kCount / 4; ++i) unpack<float>(load(static_cast<const float*>(array.data), i), out + 4 * i);
    } else {
      unpack<T>(load(static_cast<const T*>(array.data)), out);
    }
  }
};

template <class P>
struct Groups {
  using Packs = P;
  int threads, per_block;

  explicit Groups(int64_t width)
      : threads(static_cast<int>(round_up(ceil_div(P::packs_in(width), P::kPacks), kWarp))),
        per_block(greater(1, 128 / threads)) {}
};

// Calls `body` with the Groups of a packed kernel and returns true, if one fits. Parameters may be float32 or T.
// A thread holds two packs of a row of up to `short_row` packs, and four of a longer one.
template <class Body>
bool try_packed(int64_t width, std::initializer_list<Array> matrices, std::initializer_list<Array> parameters,
                int short_row, Body body) {
  const DType dtype = matrices.begin()->dtype;
  const int64_t per_pack = dtype == DType::kFloat32 ? 4 : 8, packs = ceil_div(width, per_pack);
  bool fits = dtype != DType::kFloat64 && packs <= 4 * kMaxGroup, aligned = width % per_pack == 0;
  for (const Array& array : matrices) fits &= array.dtype == dtype, aligned &= is_pack_aligned(array.data);
  for (const Array& array : parameters) {
    fits &= !array.data || array.dtype == dtype || array.dtype == DType::kFloat32;
    aligned &= is_pack_aligned(array.data);
  }
  const auto with_packs = [&](auto element) {
    using T = decltype(element);
    if (packs <= short_row)
      return aligned ? body(Groups<Packing<T, 2, true>>(width)) : body(Groups<Packing<T, 2, false>>(width));
    return aligned ? body(Groups<Packing<T, 4, true>>(width)) : body(Groups<Packing<T, 4, false>>(width));
  };
  if (fits && dtype == DType::kFloat16) with_packs(Half{});
  if (fits && dtype == DType::kBFloat16) with_packs(BFloat16{});
  if (fits && dtype == DType::kFloat32) with_packs(float{});
  return fits;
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
