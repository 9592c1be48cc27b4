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

  Row() = default;
  // A row past the last is empty.
  __device__ __forceinline__ Row(const Layout& layout, int number) {
    const int keys = number < layout.rows ? layout.keys : 0;
    start = int64_t{number} * keys, first = start & (kCount - 1), start -= first;
    end = first + keys, used = layout.causal ? lesser(first + layout.queries.peel(number) + 1, end) : end;
  }

  // Elements outside [first, used) mean nothing.
  __device__ __forceinline__ Pack load(const Layout& layout, const void* data, int position) const {
    const uint16_t* const from = static_cast<const uint16_t*>(data) + start + position;
    Pack loaded = {};
    if (position < used && start + position < layout.in_whole_packs)
      loaded = load_read_only(reinterpret_cast<const Pack*>(from));
    return loaded;
  }

  __device__ __forceinline__ bool has_ragged_pack(const Layout& layout) const {
    return start + used > layout.in_whole_packs;
  }

  // Completes `load` for the tensor's last pack. It is apart so that a thread's loads have no branch between them.
  __device__ __forceinline__ void load_ragged(const Layout& layout, const void* data, int position, Pack& to) const {
    if (start + position == layout.in_whole_packs)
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

// The flags from `index` on, of a mask of `size` bytes. Those outside the mask mean nothing.
__device__ __forceinline__ Flags load_flags(const uint8_t* mask, int64_t index, int64_t size) {
  const int excess = (reinterpret_cast<uintptr_t>(mask) + index) % 4;
  if (index >= excess && index + 12 <= size) {
    const uint32_t* const words = reinterpret_cast<const uint32_t*>(mask + (index - excess));
    const uint32_t low = __ldg(words), middle = __ldg(words + 1), high = excess ? __ldg(words + 2) : 0;
    return {{__funnelshift_r(low, middle, 8 * excess), __funnelshift_r(middle, high, 8 * excess)}};
  }
  uint64_t bytes = 0;
#pragma unroll 1
  for (int e = 0; e < kCount; ++e) {
    if (index + e >= 0 && index + e < size) bytes |= uint64_t{mask[index + e]} << 8 * e;
  }
  return {{static_cast<uint32_t>(bytes), static_cast<uint32_t>(bytes >> 32)}};
}

}  // namespace attention
}  // namespace fusedops
