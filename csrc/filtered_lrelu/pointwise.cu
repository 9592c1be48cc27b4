// filtered_lrelu with 1 x 1 filters and no resampling: y = fd * clip(leak(gain * fu * (x + bias))). StyleGAN3's ToRGB
// layers are this case, and so is the middle step of the path in three launches.
//
// Images are [N, C, H, W] with any strides, and y may be x. Half a warp takes a square of 16 x 16 outputs, a column for
// each lane, because the saved states are laid out in such squares (signs.cuh).
#include "common/fir.cuh"
#include "filtered_lrelu/grid.cuh"
#include "filtered_lrelu/routes.h"
#include "filtered_lrelu/signs.cuh"

namespace fusedops {
inline namespace pointwise {

constexpr int kThreads = 128, kBlocksAtOnce = kThreads / kBlock;

template <class T>
struct Job {
  Planes<T> y, x;
  Taps<T> before, after;
  const void* bias;
  bool bias_is_float32;
  PieceGrid grid;  // Of blocks of outputs.
  int pad_x, pad_y;
  LeakyClip<Real<T>> activation;
};

// `states` has two bits for each row of this lane's column. Lanes eight apart share the bytes of their cells.
__device__ __forceinline__ void save_states(uint16_t* block, uint32_t states, bool real) {
  const int column = threadIdx.x % kBlock, half = column / 8, parity = column % 2;
  // Of two lanes that are eight apart, the lower writes rows 0, 1, 4, 5, ... of both their columns, and the upper
  // writes the rest.
  const uint32_t other = __shfl_xor_sync(kAllLanes, states, 8);
  const uint32_t bytes =
      half ? (states & 0xf0f0f0f0u) | (other >> 4 & 0x0f0f0f0fu) : (states & 0x0f0f0f0fu) | (other << 4 & 0xf0f0f0f0u);
  uint8_t* const to = reinterpret_cast<uint8_t*>(block + 4 * half + column % 8 / 2) + parity;
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    if (real) to[16 * r] = static_cast<uint8_t>(bytes >> 8 * r);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) pointwise_kernel(const Job<T> job) {
  using R = Real<T>;
  const int block = blockIdx.x * kBlocksAtOnce + threadIdx.x / kBlock;
  const bool real = block < job.grid.blocks;
  const TileGrid::Position at = job.grid.locate(real ? block : 0);
  const int top = at.y * kBlock, column = at.x * kBlock + threadIdx.x % kBlock;
  const int rows = real && column < job.y.width ? job.y.height - top : 0;
  const unsigned height = rows && unsigned(column - job.pad_x) < unsigned(job.x.width) ? job.x.height : 0;

  const T* from =
      job.x.plane(at.n, at.c) + ((top - job.pad_y) * job.x.stride.h + (column - job.pad_x) * job.x.stride.w);
  T loaded[kBlock] = {};
#pragma unroll
  for (int i = 0; i < kBlock; ++i, from += job.x.stride.h) {
    if (unsigned(top - job.pad_y + i) < height) loaded[i] = *from;
  }
  const R bias = job.bias ? load_parameter<T>(job.bias, job.bias_is_float32, at.c) : R(0);
  const R before = job.before.gain * job.before.at(0, 0), after = job.after.at(0, 0);
  R values[kBlock];
#pragma unroll
  for (int i = 0; i < kBlock; ++i)
    values[i] = unsigned(top - job.pad_y + i) < height ? (widen(loaded[i]) + bias) * before : R(0);

  const Signs& signs = job.activation.signs;
  uint16_t* const cells = plane_cells(signs, int64_t{at.n} * job.grid.deep.divisor + at.c);
  if (signs.mode == SignMode::kRead) {
#pragma unroll
    for (int i = 0; i < kBlock; ++i) values[i] = job.activation.replay(values[i], cells, top + i, column);
  } else {
    uint32_t states = 0;
#pragma unroll
    for (int i = 0; i < kBlock; ++i) {
      unsigned state;
      values[i] = job.activation.apply(values[i], state);
      states |= state << 2 * i;
    }
    // Past the image's edge the slope is 1.
    states &= rows < kBlock ? ~(~0u << 2 * rows) : ~0u;
    if (signs.mode == SignMode::kWrite) save_states(cells + block_offset(signs, at.y, at.x), states, real);
  }

  T* to = job.y.plane(at.n, at.c) + (top * job.y.stride.h + column * job.y.stride.w);
#pragma unroll
  for (int i = 0; i < kBlock; ++i, to += job.y.stride.h) {
    if (i < rows) *to = narrow<T>(values[i] * after);
  }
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
                        PieceGrid(ceil_div(size.w, kBlock), ceil_div(size.h, kBlock), params.y),
                        params.pad_x,
                        params.pad_y,
                        LeakyClip<Real<T>>(params)};
    if (job.grid.blocks > INT32_MAX - kBlocksAtOnce) return kTooLarge;
    return launch(pointwise_kernel<T>, ceil_div(job.grid.blocks, kBlocksAtOnce), kThreads, 0, stream, job);
  });
}

}  // namespace fusedops
