// Moves the rows of attention scores between global memory and registers.
//
// A row is moved as the aligned packs that it overlaps, so its first and last pack may be shared with other rows. A
// position counts elements from the start of the row's first pack.
#pragma once

#include "common/integer.cuh"
#include "common/numeric.cuh"
#include "softmax/softmax.h"

namespace fusedops {
inline namespace attention {

constexpr int kCount = 8;  // Elements in a pack.
using Flags = Words<2>;    // A byte for each element of a pack. Any value but 0 leaves it out.

struct Layout {
  Divider queries, heads;
  int rows, keys;
  int64_t in_whole_packs;  // The tensor's elements, without those of a last pack that is not whole.
  bool causal;
};

struct Row {
  int64_t start;         // Of the first pack, in the tensor.
  int first, used, end;  // The row is [first, end), and the causal rule leaves out [used, end).
  int loadable;          // `used`, unless the row reaches into the tensor's last pack and that is not whole.

  Row() = default;
  // A row past the last is empty.
  __device__ __forceinline__ Row(const Layout& layout, int number) {
    const int keys = number < layout.rows ? layout.keys : 0;
    start = int64_t{number} * keys, first = start & (kCount - 1), start -= first;
    end = first + keys, used = layout.causal ? lesser(first + layout.queries.peel(number) + 1, end) : end;
    loadable = lesser<int64_t>(used, layout.in_whole_packs - start);
  }

  // Elements outside [first, used) mean nothing.
  __device__ __forceinline__ Pack load(const void* data, int position) const {
    const uint16_t* const from = static_cast<const uint16_t*>(data) + start + position;
    Pack loaded = {};
    if (position < loadable) loaded = load_read_only(reinterpret_cast<const Pack*>(from));
    return loaded;
  }

  // Completes `load` for the tensor's last pack. It is apart so that a thread's loads have no branch between them.
  __device__ __forceinline__ void load_ragged(const void* data, int position, Pack& to) const {
    if (loadable < used && position == loadable)
      to = gather(static_cast<const Half*>(data) + start + position, 1, 0, used - position);
  }

  __device__ __forceinline__ bool uses_all(int position) const {
    return position >= first && position + kCount <= used;
  }

  __device__ __forceinline__ Flags unused(int position) const {
    const int from = greater(first - position, 0), to = lesser(greater(used - position, 0), kCount);
    const uint32_t copies = (~(0xffu << from & ~(0xffu << to)) & 0xff) * 0x01010101u;
    return {{copies & 0x08040201u, copies & 0x80402010u}};
  }

  __device__ __forceinline__ void store(void* data, int position, const Pack& packed) const {
    uint16_t* const to = static_cast<uint16_t*>(data) + start + position;
    if (position >= first && position + kCount <= end) {
      *reinterpret_cast<Pack*>(to) = packed;
    } else if (position < end) {
      const int from = first - position, count = end - position;
#pragma unroll
      for (int e = 0; e < kCount; ++e) {
        if (e >= from && e < count) to[e] = packed.word[e / 2] >> e % 2 * 16;
      }
    }
  }
};

// Puts `absent`, which is a pair of elements, in place of those that are left out.
__device__ __forceinline__ void leave_out(const Flags& flags, uint32_t absent, Pack& values) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t bytes = flags.word[i / 2], tops = ((bytes & 0x7f7f7f7fu) + 0x7f7f7f7fu) | bytes;
    const uint32_t out = pick_bytes(tops, 0, i % 2 ? 0xbbaa : 0x9988);
    values.word[i] = (values.word[i] & ~out) | (absent & out);
  }
}

// One row of the mask. Flags that are not the row's mean nothing.
struct MaskRow {
  const uint8_t* origin;  // Of position 0.
  bool is_inner;          // The aligned words round the row lie within the mask.

  MaskRow() = default;
  __device__ __forceinline__ MaskRow(const uint8_t* mask, int64_t size, int64_t start, const Row& row)
      : origin(mask + start - row.first), is_inner(start >= 2 * kCount && start + row.end + 2 * kCount <= size) {}

  __device__ __forceinline__ int excess() const { return reinterpret_cast<uintptr_t>(origin) % 4; }

  // As with the scores, all loads come before the first branch.
  __device__ __forceinline__ void load(const Row& row, int position, uint32_t (&words)[3]) const {
    const uint32_t* const from = reinterpret_cast<const uint32_t*>(origin - excess()) + position / 4;
    const bool wanted = is_inner && position < row.used;
#pragma unroll
    for (int i = 0; i < 3; ++i) words[i] = load_if(wanted && (i < 2 || excess()), from + i, 0);
  }

  __device__ __forceinline__ Flags flags(const Row& row, int position, const uint32_t (&words)[3]) const {
    if (is_inner)
      return {{__funnelshift_r(words[0], words[1], 8 * excess()), __funnelshift_r(words[1], words[2], 8 * excess())}};
    uint64_t bytes = 0;
#pragma unroll 1
    for (int e = greater(row.first - position, 0); e < lesser(row.used - position, kCount); ++e)
      bytes |= uint64_t{origin[position + e]} << 8 * e;
    return {{static_cast<uint32_t>(bytes), static_cast<uint32_t>(bytes >> 32)}};
  }
};

}  // namespace attention
}  // namespace fusedops
