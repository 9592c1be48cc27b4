// upfirdn2d with filters up to 4x4 on channels-last images whose pixels are whole aligned packs.
//
// A block takes 64 bytes of channels over a square of pixels into shared memory. Each thread then makes a square patch
// for one word of channels, so the sixteen threads of a patch read and write adjacent words.
#include "common/tile.cuh"
#include "upfirdn2d/routes.h"
#include "upfirdn2d/tuned.cuh"

namespace fusedops {
inline namespace channels_last {

constexpr int kPixelWords = 16, kPixelPacks = kPixelWords / 4;
constexpr int kPatchesPerSide = 4;
constexpr int kThreads = kPixelWords * kPatchesPerSide * kPatchesPerSide;
constexpr int kWeights = 16;

template <class A>
struct Geometry {
  static constexpr int kPatch = 4 / A::kDown, kTile = kPatch * kPatchesPerSide, kInputs = A::inputs(kTile);
  // The halves of a warp are one patch apart vertically; the padding puts them in opposite halves of the banks.
  static constexpr int kPitchWords = kInputs * kPixelWords + kPixelWords / A::advance(kPatch);
  static constexpr int kSharedBytes = (kWeights + kInputs * kPitchWords) * 4;
};

template <class T>
struct Job {
  Planes<T> y, x;
  Taps<T> taps;
  TileGrid grid;  // Its fastest axis is the channels: x is the slice of channels, y the column and c the row.
  int channels, phase_x, phase_y, first_x, first_y;
};

template <class T, class A>
__global__ void __launch_bounds__(kThreads, 4) channels_last_kernel(const Job<T> job) {
  using G = Geometry<A>;
  constexpr int kPerWord = 4 / sizeof(T);
  float* const shared_weights = reinterpret_cast<float*>(shared_memory());
  Words<1>* const tile = reinterpret_cast<Words<1>*>(shared_weights + kWeights);

  const TileGrid::Position at = job.grid.locate(blockIdx.x);
  const int channel = at.x * kPixelWords * kPerWord, left = at.y * G::kTile, top = at.c * G::kTile;

  constexpr int kPixels = G::kInputs * G::kInputs, kPixelsAtOnce = kThreads / kPixelPacks;
  constexpr int kRounds = ceil_div(kPixels, kPixelsAtOnce);
  const int part = threadIdx.x % kPixelPacks, load_channel = channel + part * kPerPack<T>;
  const T* const from = job.x.data + (at.n * job.x.stride.n + load_channel);
  Pack loaded[kRounds] = {};
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const unsigned pixel = i * kPixelsAtOnce + threadIdx.x / kPixelPacks;
    const unsigned row = job.first_y + A::advance(top) + pixel / G::kInputs;
    const unsigned column = job.first_x + A::advance(left) + pixel % G::kInputs;
    if (pixel < kPixels && load_channel < job.channels && row < unsigned(job.x.height) &&
        column < unsigned(job.x.width)) {
      loaded[i] =
          load_read_only(reinterpret_cast<const Pack*>(from + (row * job.x.stride.h + column * job.x.stride.w)));
    }
  }
  if (threadIdx.x < kWeights)
    shared_weights[threadIdx.x] = job.taps.gain * job.taps.at(threadIdx.x / 4, threadIdx.x % 4);
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const unsigned pixel = i * kPixelsAtOnce + threadIdx.x / kPixelPacks;
    const int word = pixel / G::kInputs * G::kPitchWords + pixel % G::kInputs * kPixelWords;
    if (pixel < kPixels) reinterpret_cast<Pack*>(tile + word)[part] = loaded[i];
  }
  __syncthreads();

  const int word = threadIdx.x % kPixelWords, patch = threadIdx.x / kPixelWords;
  const int patch_row = patch % kPatchesPerSide * G::kPatch, patch_column = patch / kPatchesPerSide * G::kPatch;
  const int row = top + patch_row - job.phase_y, column = left + patch_column - job.phase_x;
  if (channel + word * kPerWord >= job.channels || row >= job.y.height || column >= job.y.width) return;

  constexpr int kSpan = A::inputs(G::kPatch);
  float weights[kWeights], out[kPerWord][G::kPatch][G::kPatch] = {};
  read_weights(shared_weights, weights);
  const Words<1>* const corner =
      tile + A::advance(patch_row) * G::kPitchWords + A::advance(patch_column) * kPixelWords + word;
#pragma unroll
  for (int i = 0; i < kSpan; ++i) {
    float in[kPerWord][kSpan];
#pragma unroll
    for (int j = 0; j < kSpan; ++j) {
      float pixel[kPerWord];
      unpack<T>(corner[i * G::kPitchWords + j * kPixelWords], pixel);
#pragma unroll
      for (int c = 0; c < kPerWord; ++c) in[c][j] = pixel[c];
    }
#pragma unroll
    for (int c = 0; c < kPerWord; ++c) add_row<A, A>(out[c], i, in[c], weights);
  }

  T* line =
      job.y.data + (at.n * job.y.stride.n + row * job.y.stride.h + column * job.y.stride.w + channel + word * kPerWord);
#pragma unroll
  for (int i = 0; i < G::kPatch; ++i, line += job.y.stride.h) {
#pragma unroll
    for (int j = 0; j < G::kPatch; ++j) {
      float pixel[kPerWord];
#pragma unroll
      for (int c = 0; c < kPerWord; ++c) pixel[c] = out[c][i][j];
      if (unsigned(row + i) < unsigned(job.y.height) && unsigned(column + j) < unsigned(job.y.width)) {
        *reinterpret_cast<Words<1>*>(line + j * job.y.stride.w) = pack<T, 1>(pixel);
      }
    }
  }
}

template <class T, class A>
bool attempt(const Upfirdn2dParams& params, Stream stream, Status& status) {
  using G = Geometry<A>;
  if (!axes_accept<A, A>(params)) return false;
  const Dims& size = params.y.size;
  const int phase_x = A::phase(params.pad_x), phase_y = A::phase(params.pad_y);
  const Job<T> job = {Planes<T>(params.y),
                      Planes<T>(params.x),
                      Taps<T>(params.filter, params.flip, params.gain),
                      TileGrid(ceil_div(size.c, kPixelPacks * kPerPack<T>), ceil_div(size.w + phase_x, G::kTile),
                               ceil_div(size.h + phase_y, G::kTile), size.n),
                      static_cast<int>(size.c),
                      phase_x,
                      phase_y,
                      A::first_input(params.pad_x),
                      A::first_input(params.pad_y)};
  status = launch(channels_last_kernel<T, A>, job.grid.blocks, kThreads, G::kSharedBytes, stream, job);
  return true;
}

}  // namespace channels_last

bool try_channels_last(const Upfirdn2dParams& params, Stream stream, Status& status) {
  return with_tuned_dtype(params.dtype, [&](auto element) {
    using T = decltype(element);
    return has_packed_pixels<T>(params.x) && has_packed_pixels<T>(params.y) &&
           (attempt<T, Same4>(params, stream, status) || attempt<T, Up4>(params, stream, status) ||
            attempt<T, Down4>(params, stream, status));
  });
}

}  // namespace fusedops
