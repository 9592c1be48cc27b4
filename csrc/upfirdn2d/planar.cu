// upfirdn2d for the filters that networks use, on [N, C, H, W] images. It is fastest when rows are contiguous.
//   y[i, j] = gain * sum over (a, c) of K[a, c] * Z[i * down + a - pad_y, j * down + c - pad_x]
// K is the filter, and Z is x with zeros inserted; upfirdn2d.h has the details.
//
// A tile is the rectangle of input that a block loads into shared memory; several small planes may share a block. A
// patch is the outputs that one thread makes in registers: one 16-byte pack wide and kRows high. The thread reads and
// converts each input of its patch once.
#include "common/tile.cuh"
#include "upfirdn2d/routes.h"
#include "upfirdn2d/tuned.cuh"

namespace fusedops {
inline namespace planar {

constexpr int kMaxThreads = 256;
// As many 16-bit packs as fit in flight in the 80 registers that leave room for three blocks.
constexpr int kInFlight = 5;

template <class Element, class AxisX, class AxisY, int kPatchRows, bool kIsSeparable = false>
struct Planar {
  using T = Element;
  using X = AxisX;
  using Y = AxisY;
  static constexpr bool kSeparable = kIsSeparable;
  static constexpr int kRows = kPatchRows, kColumns = kPerPack<T>;
  // Upsampling makes one spare column, so that either phase can be stored as an aligned pack.
  static constexpr int kComputed = kColumns + X::kUp - 1;
  static constexpr int kWeights = kSeparable ? X::kTaps + Y::kTaps : X::kTaps * Y::kTaps;
  // A 16-bit blur is bound by instructions, and its filter is nearly always an outer product. The host cannot read the
  // filter without a synchronisation, so each block tests it, and stores the answer after the weights.
  static constexpr bool kMayFactor = sizeof(T) == 2 && kWeights == 16 && X::kUp == 1 && X::kDown == 1;
  static constexpr int kWeightBytes = kWeights * sizeof(float) + (kMayFactor ? sizeof(Pack) : 0);
  // A patch reads each input row as kChunks aligned chunks.
  static constexpr int kChunkWords = 4 / X::kUp, kPerChunk = kColumns / X::kUp;
  static constexpr int kChunks = ceil_div(X::inputs(kComputed), kPerChunk);
  static_assert(kRows % Y::kUp == 0 && kWeights % 4 == 0 && kWeights <= kWarp, "patch and weights must tile evenly");

  static int packs_per_row(int patches) {
    return round_up(ceil_div((patches - 1) * X::kDown + kChunks, X::kUp), X::kDown);
  }

  // When downsampling, neighbouring threads read packs two apart. Keeping a row's even packs before its odd ones
  // makes them adjacent, and the reads free of bank conflicts.
  static __device__ __forceinline__ int slot(int index, int packs) {
    return X::kDown == 2 ? index / 2 + index % 2 * (packs / 2) : index;
  }
};

template <class T>
struct Job {
  Planes<T> y, x;
  Taps<T> taps;
  TileGrid grid;
  TileShape in, out;  // A patch is one pack wide, so out.packs counts the patches across too.
  Divider patches_y;
  int planes, channels, phase_x, phase_y, first_x, first_y;
  bool packed_output;
};

// Lane i of the first warp holds entry i of a 4x4 filter. Stores it as a row and a column if their product is the
// filter to within a few float32 roundings, and otherwise whole.
__device__ __forceinline__ void store_factored(float* weights, float weight, float gain) {
  const int tap = threadIdx.x % 16;
  weight = __shfl_sync(kAllLanes, weight, tap);
  const float across = __fdividef(__shfl_sync(kAllLanes, weight, tap % 4), __shfl_sync(kAllLanes, weight, 0));
  const float down = __shfl_sync(kAllLanes, weight, tap / 4 * 4);
  const bool factored = __all_sync(kAllLanes, fabsf(across * down - weight) <= 1e-6f * fabsf(weight));
  if (threadIdx.x == 16) weights[16] = factored;
  if (threadIdx.x >= 16) return;
  if (!factored) weights[tap] = weight * gain;
  if (factored && tap < 4) weights[tap] = across;
  if (factored && tap % 4 == 0) weights[4 + tap / 4] = down * gain;
}

template <class K, bool kSeparable>
__device__ __forceinline__ void filter_patch(const Pack* line, int packs, int patch_x, const float* shared_weights,
                                             int phase_x, Pack (&result)[K::kRows]) {
  using T = typename K::T;
  using X = typename K::X;
  using Y = typename K::Y;
  using Chunk = Words<K::kChunkWords>;
  float weights[kSeparable ? X::kTaps + Y::kTaps : K::kWeights], out[K::kRows][K::kComputed] = {};
  read_weights(shared_weights, weights);
#pragma unroll
  for (int row = 0; row < Y::inputs(K::kRows); ++row) {
    float in[K::kChunks * K::kPerChunk];
#pragma unroll
    for (int i = 0; i < K::kChunks; ++i) {
      const Chunk chunk = reinterpret_cast<const Chunk*>(line + row * packs)[patch_x + K::slot(i, packs)];
      unpack<T>(chunk, in + i * K::kPerChunk);
    }
    if constexpr (kSeparable) {
      float across[1][K::kComputed] = {};
      add_row<X, Untouched>(across, 0, in, weights);
      add_row<Untouched, Y>(out, row, across[0], weights + X::kTaps);
    } else {
      add_row<X, Y>(out, row, in, weights);
    }
  }
#pragma unroll
  for (int i = 0; i < K::kRows; ++i) {
    if constexpr (X::kUp == 2) {
#pragma unroll
      for (int j = 0; j < K::kColumns; ++j) out[i][j] = phase_x ? out[i][j + 1] : out[i][j];
    }
    result[i] = pack<T>(out[i]);
  }
}

template <class K>
__global__ void __launch_bounds__(kMaxThreads, sizeof(typename K::T) == 2 ? 3 : 4)
    planar_kernel(const Job<typename K::T> job) {
  using T = typename K::T;
  using X = typename K::X;
  using Y = typename K::Y;
  float* const weights = reinterpret_cast<float*>(shared_memory());
  Pack* const tile = reinterpret_cast<Pack*>(shared_memory() + K::kWeightBytes);

  const TileGrid::Position at = job.grid.locate(blockIdx.x);
  const int left = at.x * job.out.packs.divisor * K::kColumns, top = at.y * job.out.rows.divisor;
  const int channel = at.c * job.planes, planes = lesser(job.planes, job.channels - channel);
  const int packs = job.in.packs.divisor;

  // The filter is loaded before the tile and stored after it, so that the two loads overlap.
  const int tap = threadIdx.x;
  float weight = 0;
  if (tap < K::kWeights) {
    weight = K::kSeparable ? job.taps.factor(tap % X::kTaps) : job.taps.at(tap / X::kTaps, tap % X::kTaps);
  }
  load_tile<kInFlight>(job.x, job.x.plane(at.n, channel), job.first_y + Y::advance(top), job.first_x + X::advance(left),
                       planes, job.in, tile, [&](int index) { return K::slot(index, packs); });
  if constexpr (K::kMayFactor) {
    if (tap < kWarp) store_factored(weights, weight, job.taps.gain);
  } else if (tap < K::kWeights) {
    weights[tap] = K::kSeparable && tap < X::kTaps ? weight : weight * job.taps.gain;
  }
  tile_barrier();

  int plane = threadIdx.x;
  const int patch_x = job.out.packs.peel(plane), patch_row = job.patches_y.peel(plane) * K::kRows;
  const int row = top + patch_row - job.phase_y, column = left + patch_x * K::kColumns;
  const bool active = plane < planes && row < job.y.height && column < job.y.width;
  Pack result[K::kRows];
  if (active) {
    const Pack* line = tile + (plane * job.in.rows.divisor + Y::advance(patch_row)) * packs;
    if (K::kMayFactor && weights[K::kWeights]) {
      filter_patch<K, K::kMayFactor || K::kSeparable>(line, packs, patch_x, weights, job.phase_x, result);
    } else {
      filter_patch<K, K::kSeparable>(line, packs, patch_x, weights, job.phase_x, result);
    }
  }

  T* const origin = job.y.plane(at.n, channel);
  if (job.packed_output) {
    if (!active) return;
    T* to = origin + (plane * job.y.stride.c + row * job.y.stride.h + column);
#pragma unroll
    for (int i = 0; i < K::kRows; ++i, to += job.y.stride.h) {
      if (unsigned(row + i) < unsigned(job.y.height)) *reinterpret_cast<Pack*>(to) = result[i];
    }
    return;
  }
  __syncthreads();  // The input tile is finished with; its memory now holds the output.
  if (active) {
#pragma unroll
    for (int i = 0; i < K::kRows; ++i) {
      tile[(plane * job.out.rows.divisor + patch_row + i) * job.out.packs.divisor + patch_x] = result[i];
    }
  }
  __syncthreads();
  store_tile(job.y, origin, top - job.phase_y, left, planes, job.out, tile);
}

template <class K>
bool attempt(const Upfirdn2dParams& params, Stream stream, Status& status) {
  using T = typename K::T;
  using X = typename K::X;
  using Y = typename K::Y;
  if (!axes_accept<X, Y>(params) || (K::kSeparable && !params.filter.separable)) return false;
  Image y = params.y, x = params.x;
  merge_batch(y, x);

  Job<T> job;
  job.y = Planes<T>(y);
  job.x = Planes<T>(x);
  job.taps = Taps<T>(params.filter, params.flip, params.gain);
  job.channels = static_cast<int>(y.size.c);
  job.phase_x = X::phase(params.pad_x);
  job.phase_y = Y::phase(params.pad_y);
  job.first_x = X::first_input(params.pad_x);
  job.first_y = Y::first_input(params.pad_y);
  job.packed_output = job.y.has_packed_rows();

  // A little over 32 patches, so that widths of 2^k + 1 need no extra tile. Tall inputs get squarer tiles.
  constexpr int kMaxAcross = Y::kTaps > 4 && Y::kDown == 2 ? 20 : 36;
  const int64_t all_x = ceil_div(y.size.w, K::kColumns), all_y = ceil_div(y.size.h + job.phase_y, K::kRows);
  const int across = even_part(all_x, kMaxAcross), packs = K::packs_per_row(across);
  const auto plane_bytes = [&](int down) {
    return greater(Y::inputs(down * K::kRows) * packs, job.packed_output ? 0 : down * K::kRows * across) *
           int{sizeof(Pack)};
  };
  constexpr int kTileLimit = kSharedLimit - K::kWeightBytes;
  int down = static_cast<int>(lesser<int64_t>(all_y, kMaxThreads / across));
  while (down > 1 && plane_bytes(down) > kTileLimit) --down;
  down = even_part(all_y, down);
  const int planes_that_fit = lesser(kMaxThreads / (across * down), kTileLimit / plane_bytes(down));
  job.planes = even_part(job.channels, lesser(planes_that_fit, job.x.max_planes()));

  job.in = TileShape(Y::inputs(down * K::kRows), packs);
  job.out = TileShape(down * K::kRows, across);
  job.patches_y = Divider(down);
  job.grid = TileGrid(ceil_div(all_x, across), ceil_div(all_y, down), ceil_div(job.channels, job.planes), y.size.n);

  // Threads beyond the patches only help to load.
  const int loaders = lesser(ceil_div(job.planes * job.in.rows.divisor, kInFlight) * packs, kMaxThreads);
  const int threads = round_up(greater(job.planes * across * down, loaders), kWarp);
  status =
      launch(planar_kernel<K>, job.grid.blocks, threads, K::kWeightBytes + job.planes * plane_bytes(down), stream, job);
  return true;
}

}  // namespace planar

bool try_planar(const Upfirdn2dParams& params, Stream stream, Status& status) {
  return with_tuned_dtype(params.dtype, [&](auto element) {
    using T = decltype(element);
    // Patches of 32 outputs. A taller patch reads fewer extra input rows for each output, which matters with 12 taps.
    constexpr int kTall = 32 / kPerPack<T>;
    return attempt<Planar<T, Same4, Same4, kPerPack<T>>>(params, stream, status) ||
           attempt<Planar<T, Up4, Up4, 8>>(params, stream, status) ||
           attempt<Planar<T, Down4, Down4, 2>>(params, stream, status) ||
           // Augmentation pipelines resample by two with 12 taps, in one call or one axis at a time.
           attempt<Planar<T, Up12, Up12, kTall, true>>(params, stream, status) ||
           attempt<Planar<T, Down12, Down12, kTall / 2, true>>(params, stream, status) ||
           attempt<Planar<T, Up12, Untouched, 4>>(params, stream, status) ||
           attempt<Planar<T, Untouched, Up12, kTall>>(params, stream, status) ||
           attempt<Planar<T, Down12, Untouched, 2>>(params, stream, status) ||
           attempt<Planar<T, Untouched, Down12, 2>>(params, stream, status);
  });
}

}  // namespace fusedops
