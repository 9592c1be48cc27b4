// upfirdn2d on channels-last images whose pixels are not whole aligned packs. upfirdn2d.h has the formula:
//   y[i, j] = gain * sum over (a, c) of K[a, c] * Z[i * down + a - pad_y, j * down + c - pad_x]
//
// An image row is taken as one flat row of W * C elements, so that it moves in 16-byte packs whatever C is. A tile is a
// rectangle of pixels with all their channels, which a block loads into shared memory. A patch is the kRows x kColumns
// outputs of one channel that a thread makes. Patches are gathered in shared memory and stored as flat rows too.
#include "common/tile.cuh"
#include "upfirdn2d/routes.h"
#include "upfirdn2d/tuned.cuh"

namespace fusedops {
inline namespace interleaved {

constexpr int kThreads = 256, kInFlight = 4;

template <class Element, class AxisX, class AxisY, int kPatchRows, int kPatchColumns>
struct Interleaved {
  using T = Element;
  using X = AxisX;
  using Y = AxisY;
  static constexpr int kRows = kPatchRows, kColumns = kPatchColumns, kWeights = X::kTaps * Y::kTaps;
  // Upsampling makes one spare column, so that a tile starts at output column 0 in either phase.
  static constexpr int kComputed = kColumns + X::kUp - 1;
};

template <class T>
struct Job {
  Planes<T> y, x;
  Taps<T> taps;
  TileGrid grid;
  TileShape in, out;
  Divider channels, across;  // `across` counts a tile's patches.
  int patches, phase_x, phase_y, first_x, first_y;
};

template <class K>
__global__ void __launch_bounds__(kThreads, 4) interleaved_kernel(const Job<typename K::T> job) {
  using T = typename K::T;
  using X = typename K::X;
  using Y = typename K::Y;
  float* const shared_weights = reinterpret_cast<float*>(shared_memory());
  Pack* const input = reinterpret_cast<Pack*>(shared_weights + K::kWeights);
  Pack* const output = input + job.in.rows.divisor * job.in.packs.divisor;

  const TileGrid::Position at = job.grid.locate(blockIdx.x);
  const int channels = job.channels.divisor;
  const int left = at.x * job.across.divisor * K::kColumns, top = at.y * job.out.rows.divisor;
  const float weight = job.taps.at(threadIdx.x / X::kTaps, threadIdx.x % X::kTaps);
  load_tile<kInFlight>(job.x, job.x.plane(at.n, 0), job.first_y + Y::advance(top),
                       (job.first_x + X::advance(left)) * channels, 1, job.in, input, [](int index) { return index; });
  if (threadIdx.x < K::kWeights) shared_weights[threadIdx.x] = weight * job.taps.gain;
  tile_barrier();

  float weights[K::kWeights];
  read_weights(shared_weights, weights);
  const int in_pitch = job.in.packs.divisor * kPerPack<T>, out_pitch = job.out.packs.divisor * kPerPack<T>;
#pragma unroll 1
  for (int patch = threadIdx.x; patch < job.patches; patch += kThreads) {
    int row = patch;
    const int channel = job.channels.peel(row), column = job.across.peel(row) * K::kColumns;
    row *= K::kRows;
    const T* from =
        reinterpret_cast<const T*>(input) + (Y::advance(row) * in_pitch + X::advance(column) * channels + channel);
    float out[K::kRows][K::kComputed] = {};
#pragma unroll
    for (int i = 0; i < Y::inputs(K::kRows); ++i, from += in_pitch) {
      float in[X::inputs(K::kComputed)];
#pragma unroll
      for (int j = 0; j < X::inputs(K::kComputed); ++j) in[j] = widen(from[j * channels]);
      add_row<X, Y>(out, i, in, weights);
    }
    T* to = reinterpret_cast<T*>(output) + (row * out_pitch + column * channels + channel);
#pragma unroll
    for (int i = 0; i < K::kRows; ++i, to += out_pitch) {
#pragma unroll
      for (int j = 0; j < K::kColumns; ++j)
        to[j * channels] = narrow<T>(job.phase_x ? out[i][j + X::kUp - 1] : out[i][j]);
    }
  }
  __syncthreads();
  Planes<T> y = job.y;  // A tile's rows are rounded up to whole packs, and what is spare must not be stored.
  y.width = lesser(y.width, (left + job.across.divisor * K::kColumns) * channels);
  store_tile(y, y.plane(at.n, 0), top - job.phase_y, left * channels, 1, job.out, output);
}

// One plane, whose rows hold every channel.
inline Image flat(const Image& image) {
  return {
      image.data, {image.size.n, 1, image.size.h, image.size.w * image.size.c}, {image.stride.n, 0, image.stride.h, 1}};
}

template <class T>
bool can_flatten(const Image& image, int pad_x) {
  const int64_t widest = greater(greater(image.stride.h, image.size.w * image.size.c), abs(pad_x) * image.size.c);
  return image.stride.c == 1 && image.stride.w == image.size.c && widest * sizeof(T) <= Planes<T>::kMaxRowBytes;
}

template <class K>
bool attempt(const Upfirdn2dParams& params, Stream stream, Status& status) {
  using T = typename K::T;
  using X = typename K::X;
  using Y = typename K::Y;
  if (!axes_accept<X, Y>(params)) return false;
  const Dims& size = params.y.size;
  const int phase_y = Y::phase(params.pad_y);
  const int64_t all_x = ceil_div(size.w, K::kColumns), all_y = ceil_div(size.h + phase_y, K::kRows);
  const auto in_packs = [&](int across) {
    return ceil_div(X::inputs(across * K::kColumns + X::kUp - 1) * size.c, kPerPack<T>);
  };
  const auto out_packs = [&](int across) { return ceil_div(across * K::kColumns * size.c, kPerPack<T>); };
  const auto bytes = [&](int across, int down) {
    return (Y::inputs(down * K::kRows) * in_packs(across) + down * K::kRows * out_packs(across)) * sizeof(Pack) +
           K::kWeights * sizeof(float);
  };
  const auto fits = [&](int across, int down) {
    return across <= all_x && down <= all_y && bytes(across, down) <= kSharedLimit &&
           greater(in_packs(across), out_packs(across)) <= kThreads;
  };
  if (!fits(1, 1)) return false;
  // The largest square tile, which reads the fewest pixels twice, and then whatever else fits along each axis.
  int across = 1;
  for (int step = kThreads; step; step /= 2) across += fits(across + step, across + step) * step;
  int down = across;
  for (int step = kThreads; step; step /= 2) across += fits(across + step, down) * step;
  for (int step = kThreads; step; step /= 2) down += fits(across, down + step) * step;
  across = even_part(all_x, across), down = even_part(all_y, down);

  const Job<T> job = {Planes<T>(flat(params.y)),
                      Planes<T>(flat(params.x)),
                      Taps<T>(params.filter, params.flip, params.gain),
                      TileGrid(ceil_div(all_x, across), ceil_div(all_y, down), 1, size.n),
                      TileShape(Y::inputs(down * K::kRows), in_packs(across)),
                      TileShape(down * K::kRows, out_packs(across)),
                      Divider(size.c),
                      Divider(across),
                      static_cast<int>(across * down * size.c),
                      X::phase(params.pad_x),
                      phase_y,
                      X::first_input(params.pad_x),
                      Y::first_input(params.pad_y)};
  status = launch(interleaved_kernel<K>, job.grid.blocks, kThreads, bytes(across, down), stream, job);
  return true;
}

}  // namespace interleaved

bool try_interleaved(const Upfirdn2dParams& params, Stream stream, Status& status) {
  return with_tuned_dtype(params.dtype, [&](auto element) {
    using T = decltype(element);
    if (!can_flatten<T>(params.x, params.pad_x) || !can_flatten<T>(params.y, 0)) return false;
    if (Untouched::accepts(params.up_x, params.down_x, params.filter.width)) {
      // A filter that is one column wide treats all the elements of a flat row alike.
      Upfirdn2dParams planes = params;
      planes.y = flat(params.y), planes.x = flat(params.x), planes.pad_x *= params.x.size.c;
      return try_planar(planes, stream, status);
    }
    // direct.cu is quicker for a float32 blur, and for downsampling with four taps.
    if constexpr (sizeof(T) == 2) {
      if (attempt<Interleaved<T, Same4, Same4, 4, 4>>(params, stream, status)) return true;
    }
    return attempt<Interleaved<T, Up4, Up4, 4, 4>>(params, stream, status) ||
           attempt<Interleaved<T, Up12, Untouched, 2, 8>>(params, stream, status) ||
           attempt<Interleaved<T, Down12, Untouched, 2, 4>>(params, stream, status);
  });
}

}  // namespace fusedops
