// Moves rectangles of image planes between global and shared memory.
//
// A tile lands in shared memory aligned and padded with zeros, although rows of odd width start at every alignment.
// Elements of four bytes or more are copied asynchronously, one a lane. Sixteen-bit ones are too small for that: a
// thread fetches the two aligned packs that straddle the one it wants, and shifts them in registers.
#pragma once

#include "common/integer.cuh"
#include "common/numeric.cuh"

namespace fusedops {

// Treats a batch as one image of N * C planes where both tensors allow it, so that a tile can span images.
inline void merge_batch(Image& a, Image& b) {
  const auto mergeable = [](const Image& image) {
    return image.size.c == 1 || image.stride.n == image.size.c * image.stride.c;
  };
  if (a.size.n == 1 || !mergeable(a) || !mergeable(b) || a.size.n * a.size.c > INT32_MAX / 2) return;
  const auto merge = [](Image& image) {
    if (image.size.c == 1) image.stride.c = image.stride.n;
    image.size.c *= image.size.n;
    image.size.n = 1;
  };
  merge(a);
  merge(b);
}

// One past the last byte of an image that is not empty.
template <class T>
uintptr_t end_of(const Image& image) {
  const Dims &size = image.size, &stride = image.stride;
  const int64_t last =
      (size.n - 1) * stride.n + (size.c - 1) * stride.c + (size.h - 1) * stride.h + (size.w - 1) * stride.w;
  return reinterpret_cast<uintptr_t>(image.data) + (last + 1) * sizeof(T);
}

// An image as kernels see it: planes of height x width pixels, one for each batch entry and channel.
template <class T>
struct Planes {
  T* data;
  Dims stride;
  int height, width;
  // Two packs may be read at any aligned address in [wide_begin, wide_end) without leaving the tensor.
  uintptr_t wide_begin, wide_end;
  uint32_t row_bytes, plane_bytes;

  // A tile has at most kSharedLimit / 16 lines, so under these limits it spans less than 2^31 bytes.
  static constexpr int64_t kMaxRowBytes = 1 << 18, kMaxPlanesBytes = 1 << 30;

  Planes() = default;
  explicit Planes(const Image& image)
      : data(static_cast<T*>(image.data)),
        stride(image.stride),
        height(static_cast<int>(image.size.h)),
        width(static_cast<int>(image.size.w)) {
    wide_begin = reinterpret_cast<uintptr_t>(data);
    const bool wide = stride.w == 1 && stride.h * int64_t{sizeof(T)} <= kMaxRowBytes;
    wide_end = wide ? end_of<T>(image) - (2 * sizeof(Pack) - 1) : 0;
    row_bytes = static_cast<uint32_t>(stride.h * sizeof(T));
    plane_bytes = static_cast<uint32_t>(stride.c * sizeof(T));
  }

  // How many planes one tile may hold.
  int max_planes() const { return static_cast<int>(1 + kMaxPlanesBytes / (stride.c * sizeof(T) + 2)); }

  // Whether every row is a whole number of aligned packs.
  bool has_packed_rows() const {
    return stride.w == 1 && is_pack_aligned(data) && (width | stride.h | stride.c | stride.n) % kPerPack<T> == 0;
  }

  __device__ __forceinline__ T* plane(int n, int c) const { return data + n * stride.n + c * stride.c; }
};

// The tiles of one launch, a block each. Neighbouring tiles get consecutive block numbers, so the pixels that they
// share are read from the cache.
struct TileGrid {
  Divider across, down, deep;
  int64_t blocks;

  struct Position {
    int x, y, c, n;
  };

  TileGrid() = default;
  TileGrid(int64_t tiles_x, int64_t tiles_y, int64_t tiles_c, int64_t batch)
      : across(tiles_x), down(tiles_y), deep(tiles_c), blocks(tiles_x * tiles_y * tiles_c * batch) {}

  __device__ __forceinline__ Position locate(int index) const {
    const int x = across.peel(index), y = down.peel(index), c = deep.peel(index);
    return {x, y, c, index};
  }
};

// A tile is `rows` x `packs` packs of each of its planes. A line is plane * rows + row.
struct TileShape {
  Divider rows, packs;
  // load_elements gives a thread up to 20 rows of one column. With fewer, working out the first address would dominate.
  Divider parts;
  int part_rows;

  TileShape() = default;
  TileShape(int64_t row_count, int64_t pack_count)
      : rows(row_count), packs(pack_count), part_rows(even_part(row_count, 20)) {
    parts = Divider(ceil_div(row_count, part_rows));
  }
};

// Ones in the 16-bit elements of a pack that lie within a row of `width`. The pack overlaps the row, from `column`.
__device__ __forceinline__ Pack row_mask(int column, int width) {
  const uint32_t inside = ~(~0u << lesser(width - column, 8)) & ~0u << greater(-column, 0);
  Pack mask;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    mask.word[i] = (inside & 1 << 2 * i ? 0x0000ffffu : 0) | (inside & 2 << 2 * i ? 0xffff0000u : 0);
  }
  return mask;
}

// A thread stays in one column of packs, with kInFlight of them on their way at once.
template <int kInFlight, class T, class Slot>
__device__ __forceinline__ void load_shifted(const Planes<T>& image, const T* origin, int top, int left, int planes,
                                             const TileShape& shape, Pack* tile, Slot slot) {
  const Divider &rows = shape.rows, &packs = shape.packs;
  constexpr int kCount = kPerPack<T>;
  int first = threadIdx.x;
  const int index = packs.peel(first), column = left + index * kCount;
  const int step = packs.quotient(blockDim.x), lines = planes * rows.divisor;
  if (first >= step) return;
  tile += slot(index);
  const bool overlaps = column > -kCount && column < image.width;
  const unsigned height = overlaps ? image.height : 0;
  const Pack mask = overlaps ? row_mask(column, image.width) : Pack{};

  // Within the tile, addresses are 32-bit byte offsets from an aligned base.
  const uintptr_t corner = reinterpret_cast<uintptr_t>(origin) + (top * image.stride.h + left) * int64_t{sizeof(T)};
  const uintptr_t base = corner & ~uintptr_t{15};
  const uint32_t start = (corner & 15) + index * sizeof(Pack);
  const auto offset_of = [&](uintptr_t address) {
    return address <= base ? 0 : static_cast<uint32_t>(lesser<uintptr_t>(address - base, INT32_MAX));
  };
  const uint32_t wide_begin = offset_of(image.wide_begin), wide_end = offset_of(image.wide_end);

#pragma unroll 1
  for (; first < lines; first += kInFlight * step) {
    Pack low[kInFlight] = {}, high[kInFlight] = {};
    uint32_t shift[kInFlight], missed = 0;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      int plane = first + i * step;
      const int row = rows.peel(plane);
      const uint32_t offset = start + plane * image.plane_bytes + row * image.row_bytes, aligned = offset & ~15u;
      const bool inside = plane < planes && unsigned(top + row) < height;
      const bool wide = aligned >= wide_begin && aligned < wide_end;
      const Pack* const from = reinterpret_cast<const Pack*>(base + aligned);
      shift[i] = offset & 15;
      if (inside && wide) low[i] = load_read_only(from);
      if (inside && wide && shift[i]) high[i] = load_read_only(from + 1);
      if (inside && !wide) missed |= 1 << i;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      Pack value = shift_packs<T>(low[i], high[i], shift[i]);
#pragma unroll
      for (int w = 0; w < 4; ++w) value.word[w] &= mask.word[w];
      if (first + i * step < lines) tile[(first + i * step) * packs.divisor] = value;
    }
    // Strided rows, and the two ends of the tensor, are read an element at a time over the zeros placed above.
#pragma unroll 1
    for (int line = first; missed; missed >>= 1, line += step) {
      if (!(missed & 1)) continue;
      int plane = line;
      const int row = top + rows.peel(plane);
      const T* from = origin + (plane * image.stride.c + row * image.stride.h + column * image.stride.w);
      tile[line * packs.divisor] = gather(from, image.stride.w, -column, image.width - column);
    }
  }
}

// A thread copies part of one column at a time, which costs only two additions and a comparison per element.
template <class T, class Slot>
__device__ __forceinline__ void load_elements(const Planes<T>& image, const T* origin, int top, int left, int planes,
                                              const TileShape& shape, Pack* tile, Slot slot) {
  constexpr int kCount = kPerPack<T>;
  const int pitch_bytes = shape.packs.divisor * sizeof(Pack);
  origin += top * image.stride.h + left * image.stride.w;
#pragma unroll 1
  for (unsigned item = threadIdx.x;; item += blockDim.x) {
    int plane = item / kCount;
    const int index = shape.packs.peel(plane);
    const unsigned first = shape.parts.peel(plane) * shape.part_rows, column = index * kCount + item % kCount;
    if (plane >= planes) return;
    const unsigned height = left + column < unsigned(image.width) ? image.height : 0;
    const T* from = origin + (unsigned(plane) * image.stride.c + first * image.stride.h + column * image.stride.w);
    SharedAddress to = shared_address(tile) + ((plane * shape.rows.divisor + first) * pitch_bytes +
                                               slot(index) * sizeof(Pack) + item % kCount * sizeof(T));
    const int end = top + lesser<int>(first + shape.part_rows, shape.rows.divisor);
#pragma unroll 4
    for (int row = top + first; row < end; ++row, from += image.stride.h, to += pitch_bytes) {
      copy_async(to, from, unsigned(row) < height);
    }
  }
}

// The whole block, of at least shape.packs threads, reads the tile whose corner is (top, left) of the plane at
// `origin`. Pixels off the image are zero. Pack i of a line goes to place slot(i) in it. The tile is ready after
// tile_barrier().
template <int kInFlight, class T, class Slot>
__device__ __forceinline__ void load_tile(const Planes<T>& image, const T* origin, int top, int left, int planes,
                                          const TileShape& shape, Pack* tile, Slot slot) {
  if constexpr (sizeof(T) == 2) {
    load_shifted<kInFlight>(image, origin, top, left, planes, shape, tile, slot);
  } else {
    load_elements(image, origin, top, left, planes, shape, tile, slot);
  }
}

__device__ __forceinline__ void tile_barrier() {
  wait_for_copies();
  __syncthreads();
}

// Writes the part of a tile in shared memory that lies on the image, for rows that are not whole aligned packs.
template <class T>
__device__ __forceinline__ void store_tile(const Planes<T>& image, T* origin, int top, int left, int planes,
                                           const TileShape& shape, const Pack* tile) {
  constexpr int kCount = kPerPack<T>;
  const int packs = shape.packs.divisor, lines = planes * shape.rows.divisor;
  const int width = lesser(packs * kCount, image.width - left);
  origin += top * image.stride.h + left * image.stride.w;
  // Calls write(line in the tile, line in the image) for every `step`th line that lies on the image.
  const auto for_lines = [&](int line, int step, auto write) {
    if (line >= step) return;
#pragma unroll 1
    for (; line < lines; line += step) {
      int plane = line;
      const unsigned row = shape.rows.peel(plane);
      if (top + row >= unsigned(image.height)) continue;
      write(tile + line * packs, origin + (unsigned(plane) * image.stride.c + row * image.stride.h));
    }
  };
  const auto head_of = [](const T* to) { return int(-reinterpret_cast<uintptr_t>(to) % sizeof(Pack) / sizeof(T)); };

  int line = threadIdx.x;
  if (image.stride.w != 1 || width < 4 * kCount) {
    line /= kCount;
    const int column = shape.packs.peel(line) * kCount + threadIdx.x % kCount;
    const int step = shape.packs.quotient(blockDim.x / kCount);
    // A tile wider than the block is taken a line at a time.
    for_lines(line, greater(step, 1), [&](const Pack* from, T* to) {
#pragma unroll 1
      for (int i = column; i < width; i += blockDim.x) to[i * image.stride.w] = reinterpret_cast<const T*>(from)[i];
    });
    return;
  }
  // The aligned packs within each line, and then the elements before the first and after the last.
  const int index = shape.packs.peel(line);
  for_lines(line, shape.packs.quotient(blockDim.x), [&](const Pack* from, T* to) {
    const int head = head_of(to), start = head + index * kCount;
    if (start + kCount > width) return;
    const Pack low = from[index], high = from[index + (head > 0)];
    *reinterpret_cast<Pack*>(to + start) = shift_packs<T>(low, high, head * sizeof(T));
  });
  const int loose = threadIdx.x % kCount;
  for_lines(threadIdx.x / kCount, blockDim.x / kCount, [&](const Pack* from, T* to) {
    const int head = head_of(to), tail = width - unsigned(width - head) % kCount + loose;
    if (loose < head) to[loose] = reinterpret_cast<const T*>(from)[loose];
    if (tail < width) to[tail] = reinterpret_cast<const T*>(from)[tail];
  });
}

}  // namespace fusedops
