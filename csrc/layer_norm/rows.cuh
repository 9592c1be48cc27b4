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

// One thread's share of a row. The row's body is whole packs that are aligned in the output, dealt out to the threads
// in turn. Unless every operand is aligned, one to two packs' worth of elements at each end stay out of the body. These
// are the loose elements, and the first warp takes them, one a lane. An operand whose body is not aligned is read
// through the aligned packs around it, which the loose elements keep inside the row.
template <class Element, int kPackCount, bool kIsAligned>
struct Share {
  using T = Element;
  static constexpr int kPacks = kPackCount, kCount = kPerPack<T>;
  static constexpr bool kAligned = kIsAligned;
  int lane, group, head = 0, packs, loose = 0;  // `loose` is this thread's column.
  bool has_loose = false;

  __device__ __forceinline__ Share(const T* output, int width, int own_lane, int threads)
      : lane(own_lane), group(threads), packs(width / kCount) {
    if (kAligned) return;
    head = kCount + -reinterpret_cast<uintptr_t>(output) % sizeof(Pack) / sizeof(T);
    packs = greater(width - head - kCount, 0) / kCount;
    loose = lane < head ? lane : lane + packs * kCount;
    has_loose = loose < width;
  }

  __device__ __forceinline__ bool has(int i) const { return lane + i * group < packs; }
  __device__ __forceinline__ int column(int i) const { return head + (lane + i * group) * kCount; }

  template <class S>
  __device__ __forceinline__ int skew(const S* row) const {
    return kAligned ? 0 : reinterpret_cast<uintptr_t>(row + head) % sizeof(Pack);
  }

  // The aligned pack in which pack i starts, or a later one. `settle` makes pack i of it, and waits for the load.
  template <class S>
  __device__ __forceinline__ Pack fetch(const S* row, int i, int later = 0) const {
    return load_read_only(reinterpret_cast<const Pack*>(row + column(i) - skew(row) / sizeof(S)) + later);
  }

  template <class S>
  __device__ __forceinline__ Pack settle(const Pack& fetched, const S* row, int i) const {
    return skew(row) ? shift_packs<S>(fetched, fetch(row, i, 1), skew(row)) : fetched;
  }

  template <class S>
  __device__ __forceinline__ void store(S* row, int i, const float (&values)[kCount]) const {
#pragma unroll
    for (int e = 0; e < kCount; e += kPerPack<S>) *reinterpret_cast<Pack*>(row + column(i) + e) = pack<S>(values + e);
  }

  __device__ __forceinline__ void load_parameters(const Array& array, int i, float absent, float (&out)[kCount]) const {
    if (!array.data) {
#pragma unroll
      for (float& value : out) value = absent;
    } else if (array.dtype == DType::kFloat32) {
#pragma unroll
      for (int e = 0; e < kCount; e += 4) {
        const float* const row = static_cast<const float*>(array.data) + e;
        unpack<float>(settle(fetch(row, i), row, i), out + e);
      }
    } else {
      const T* const row = static_cast<const T*>(array.data);
      unpack<T>(settle(fetch(row, i), row, i), out);
    }
  }

  __device__ __forceinline__ float loose_parameter(const Array& array, float absent) const {
    return has_loose && array.data ? load_parameter<T>(array.data, array.dtype == DType::kFloat32, loose) : absent;
  }
};

template <class S>
struct Groups {
  using Shares = S;
  int threads, per_block;

  explicit Groups(int64_t packs)
      : threads(static_cast<int>(round_up(ceil_div(packs, S::kPacks), kWarp))), per_block(greater(1, 128 / threads)) {}
};

// Calls `body` with the Groups of a packed kernel and returns true, if one fits. Parameters may be float32 or T.
// A thread holds two packs of a row of up to `short_row` packs, and four of a longer one.
template <class Body>
bool try_packed(int64_t width, std::initializer_list<Array> matrices, std::initializer_list<Array> parameters,
                int short_row, Body body) {
  const DType dtype = matrices.begin()->dtype;
  const int64_t per_pack = dtype == DType::kFloat32 ? 4 : 8;
  bool fits = dtype != DType::kFloat64, aligned = width % per_pack == 0;
  for (const Array& array : matrices) fits &= array.dtype == dtype, aligned &= is_pack_aligned(array.data);
  for (const Array& array : parameters) {
    fits &= !array.data || array.dtype == dtype || array.dtype == DType::kFloat32;
    aligned &= is_pack_aligned(array.data);
  }
  const int64_t packs = greater<int64_t>(width / per_pack - (aligned ? 0 : 2), 1);
  if (!fits || packs > 4 * kMaxGroup) return false;
  const auto with_packs = [&](auto element) {
    using T = decltype(element);
    if (packs <= short_row)
      return aligned ? body(Groups<Share<T, 2, true>>(packs)) : body(Groups<Share<T, 2, false>>(packs));
    return aligned ? body(Groups<Share<T, 4, true>>(packs)) : body(Groups<Share<T, 4, false>>(packs));
  };
  if (dtype == DType::kFloat16) with_packs(Half{});
  if (dtype == DType::kBFloat16) with_packs(BFloat16{});
  if (dtype == DType::kFloat32) with_packs(float{});
  return true;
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
