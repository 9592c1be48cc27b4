// upfirdn2d with filters up to 4 x 4 on channels-last images, [N, H, W, C] in memory. upfirdn2d.h has the formula:
//   y[i, j] = gain * sum over (a, c) of K[a, c] * Z[i * down + a - pad_y, j * down + c - pad_x]
//
// A slice is 64 bytes of neighbouring channels. A tile is one slice of a square of pixels, which a block loads into
// shared memory. A patch is a small square of outputs, which sixteen threads make together, each for one 4-byte word of
// the slice, so that they read and write adjacent words. An image is packed if each pixel is whole aligned packs.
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
  uintptr_t x_end;  // One past x's last byte.
};

template <class T, class A, bool kPacked>
__global__ void __launch_bounds__(kThreads, kPacked ? 4 : 3) channels_last_kernel(const Job<T> job) {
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
  // Unless the image is packed, a thread loads the two aligned packs that hold its channels, and shifts them.
  Pack loaded[kRounds] = {}, beyond[kRounds] = {};
  uint32_t shifts = 0, missed = 0;  // Four bits for each round, and one.
  static_assert(kRounds <= 8);
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const unsigned pixel = i * kPixelsAtOnce + threadIdx.x / kPixelPacks;
    const unsigned row = job.first_y + A::advance(top) + pixel / G::kInputs;
    const unsigned column = job.first_x + A::advance(left) + pixel % G::kInputs;
    if (pixel < kPixels && load_channel < job.channels && row < unsigned(job.x.height) &&
        column < unsigned(job.x.width)) {
      const T* const wanted = from + (row * job.x.stride.h + column * job.x.stride.w);
      const uintptr_t address = reinterpret_cast<uintptr_t>(wanted),
                      aligned = kPacked ? address : address & ~uintptr_t{15};
      if (kPacked || (aligned >= job.x.wide_begin && aligned + 2 * sizeof(Pack) <= job.x_end)) {
        loaded[i] = load_read_only(reinterpret_cast<const Pack*>(aligned));
        if (!kPacked) beyond[i] = load_read_only(reinterpret_cast<const Pack*>(aligned) + 1);
        shifts |= static_cast<uint32_t>(address - aligned) << 4 * i;
      } else {
        missed |= 1 << i;
      }
    }
  }
  if (threadIdx.x < kWeights)
    shared_weights[threadIdx.x] = job.taps.gain * job.taps.at(threadIdx.x / 4, threadIdx.x % 4);
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const unsigned pixel = i * kPixelsAtOnce + threadIdx.x / kPixelPacks;
    const int word = pixel / G::kInputs * G::kPitchWords + pixel % G::kInputs * kPixelWords;
    if (pixel < kPixels)
      reinterpret_cast<Pack*>(tile + word)[part] =
          kPacked ? loaded[i] : shift_packs<T>(loaded[i], beyond[i], shifts >> 4 * i & 15);
  }
  // At the two ends of the tensor those packs would reach outside it, so its elements are read one by one.
#pragma unroll 1
  for (unsigned pixel = threadIdx.x / kPixelPacks; !kPacked && missed; missed >>= 1, pixel += kPixelsAtOnce) {
    if (!(missed & 1)) continue;
    const int row = job.first_y + A::advance(top) + pixel / G::kInputs;
    const int column = job.first_x + A::advance(left) + pixel % G::kInputs;
    reinterpret_cast<Pack*>(tile + (pixel / G::kInputs * G::kPitchWords + pixel % G::kInputs * kPixelWords))[part] =
        gather(from + (row * job.x.stride.h + column * job.x.stride.w), 1, 0, job.channels - load_channel);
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
        T* const to = line + j * job.y.stride.w;
        const Words<1> bits = pack<T, 1>(pixel);
        if constexpr (kPacked) {
          *reinterpret_cast<Words<1>*>(to) = bits;
        } else if (reinterpret_cast<uintptr_t>(to) % 4 == 0 && channel + word * kPerWord + 1 < job.channels) {
          *reinterpret_cast<Words<1>*>(to) = bits;
        } else {
          to[0].bits = static_cast<uint16_t>(bits.word[0]);
          if (channel + word * kPerWord + 1 < job.channels) to[1].bits = static_cast<uint16_t>(bits.word[0] >> 16);
        }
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
                      A::first_input(params.pad_y),
                      end_of<T>(params.x)};
  const bool packed = has_packed_pixels<T>(params.x) && has_packed_pixels<T>(params.y);
  // Threads whose channels do not exist are idle, and shifting costs instructions. These are the cases in which this
  // kernel is still quicker than interleaved.cu and direct.cu.
  constexpr bool kTakesAny = sizeof(T) == 2 && A::kDown == 1;
  const int64_t busy_quarters = 4 * size.c / round_up(size.c, kPixelPacks * kPerPack<T>);
  const bool shifts_well = kTakesAny && (A::kUp == 1 ? busy_quarters >= 3 : has_packed_pixels<T>(params.y));
  if (busy_quarters < 2 || !(packed || shifts_well)) return false;
  status = launch(packed ? channels_last_kernel<T, A, true> : channels_last_kernel<T, A, !kTakesAny>, job.grid.blocks,
                  kThreads, G::kSharedBytes, stream, job);
  return true;
}

}  // namespace channels_last

bool try_channels_last(const Upfirdn2dParams& params, Stream stream, Status& status) {
  return with_tuned_dtype(params.dtype, [&](auto element) {
    using T = decltype(element);
    return params.x.stride.c == 1 && params.y.stride.c == 1 &&
           (attempt<T, Same4>(params, stream, status) || attempt<T, Up4>(params, stream, status) ||
            attempt<T, Down4>(params, stream, status));
  });
}

}  // namespace fusedops
