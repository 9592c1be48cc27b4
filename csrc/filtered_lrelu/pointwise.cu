// filtered_lrelu with 1 x 1 filters and no resampling: the ToRGB layers, and the middle step of the general path.
// A warp takes a block of 16 x 16 outputs, and each lane the eight elements of one cell.
#include "common/fir.cuh"
#include "common/tile.cuh"
#include "filtered_lrelu/routes.h"
#include "filtered_lrelu/signs.cuh"

namespace fusedops {
inline namespace pointwise {

constexpr int kWarps = 8;

template <class T>
struct Job {
  Planes<T> y, x;
  Taps<T> before, after;
  const void* bias;
  bool bias_is_float32;
  TileGrid grid;  // Of warps.
  int pad_x, pad_y;
  LeakyClip<Real<T>> activation;
};

template <class T>
__global__ void __launch_bounds__(kWarps* kWarp) pointwise_kernel(const Job<T> job) {
  using R = Real<T>;
  const int warp = blockIdx.x * kWarps + threadIdx.x / kWarp, cell = threadIdx.x % kWarp;
  if (warp >= job.grid.blocks) return;
  const TileGrid::Position at = job.grid.locate(warp);
  const Signs& signs = job.activation.signs;
  uint16_t* const cells = plane_cells(signs, int64_t{at.n} * job.grid.deep.divisor + at.c);
  const T* const from = job.x.plane(at.n, at.c);
  T* const to = job.y.plane(at.n, at.c);

  T loaded[8] = {};
  bool real[8];
#pragma unroll
  for (int field = 0; field < 8; ++field) {
    const unsigned row = at.y * kBlock + field_row(cell, field) - job.pad_y;
    const unsigned column = at.x * kBlock + field_column(cell, field) - job.pad_x;
    real[field] = row < unsigned(job.x.height) && column < unsigned(job.x.width);
    if (real[field]) loaded[field] = from[row * job.x.stride.h + column * job.x.stride.w];
  }
  const R bias = job.bias ? load_parameter<T>(job.bias, job.bias_is_float32, at.c) : R(0);
  const R before = job.before.gain * job.before.at(0, 0), after = job.after.at(0, 0);

  unsigned states = 0;
#pragma unroll
  for (int field = 0; field < 8; ++field) {
    const int row = at.y * kBlock + field_row(cell, field), column = at.x * kBlock + field_column(cell, field);
    if (row >= job.y.height || column >= job.y.width) continue;
    R value = real[field] ? (widen(loaded[field]) + bias) * before : R(0);
    unsigned state = 0;
    value = signs.mode == SignMode::kRead ? job.activation.replay(value, cells, row, column)
                                          : job.activation.apply(value, state);
    states |= state << 2 * field;
    to[row * job.y.stride.h + column * job.y.stride.w] = narrow<T>(value * after);
  }
  if (signs.mode == SignMode::kWrite) cells[block_offset(signs, at.y, at.x) + cell] = static_cast<uint16_t>(states);
}

}  // namespace pointwise

Status run_pointwise(const FilteredLreluParams& params, Stream stream) {
  return with_dtype(params.dtype, [&](auto element) -> Status {
    using T = decltype(element);
    const Dims& size = params.y.size;
    const Job<T> job = {Planes<T>(params.y),
                        Planes<T>(params.x),
                        Taps<T>(params.up_filter, true, params.gain),
                        Taps<T>(params.down_filter, true, 1),
                        params.bias,
                        params.bias_is_float32,
                        TileGrid(ceil_div(size.w, kBlock), ceil_div(size.h, kBlock), size.c, size.n),
                        params.pad_x,
                        params.pad_y,
                        LeakyClip<Real<T>>(params)};
    if (job.grid.blocks > INT32_MAX - kWarps) return kTooLarge;
    return launch(pointwise_kernel<T>, ceil_div(job.grid.blocks, kWarps), kWarps * kWarp, 0, stream, job);
  });
}

}  // namespace fusedops
