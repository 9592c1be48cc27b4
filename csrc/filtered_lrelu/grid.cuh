// The order in which filtered_lrelu's kernels take the pieces of their planes.
#pragma once

#include "common/tile.cuh"

namespace fusedops {

// A piece is part of one plane. In channels-last, neighbouring channels share 32-byte memory sectors, so their pieces
// are scheduled together and L2 serves all but the first.
struct PieceGrid : TileGrid {
  Divider inner, outer;  // The channels, as the fastest axis or as the slowest. The other has the size 1.

  PieceGrid() = default;
  PieceGrid(int64_t pieces_x, int64_t pieces_y, const Image& image)
      : TileGrid(pieces_x, pieces_y, image.size.c, image.size.n),
        inner(is_channels_last(image) ? deep : Divider(1)),
        outer(is_channels_last(image) ? Divider(1) : deep) {}

  __device__ __forceinline__ Position locate(int index) const {
    const int low = inner.peel(index), x = across.peel(index), y = down.peel(index), high = outer.peel(index);
    return {x, y, low + high, index};
  }
};

}  // namespace fusedops
