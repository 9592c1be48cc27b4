// The geometry of the tensor-core kernel, and its filters as banded matrices.
//
// Filtering an axis is a product with a matrix that has the taps along a band. Padding, phase and alignment are only
// offsets of that band, so the kernel's own indices are all constants. Each block builds the bands once, in shared
// memory, already cut into the fragments that mma takes.
#pragma once

#include "common/fir.cuh"
#include "filtered_lrelu/signs.cuh"

namespace fusedops {

// A warp moves down a strip of kWidth outputs. Each step makes one row of blocks of V; two steps make kRows outputs.
template <class C>
struct Strip {
  static constexpr int kTiles = C::kDown == 2 ? 3 : 2, kWidth = 16 * kTiles, kRows = 2 * kBlock / C::kDown;
  // Sixteen outputs reach over kSpanX blocks; a round's rows over kSpanY, of which all but two are carried over.
  static constexpr int kSpanX = 3 * C::kDown / 2, kSpanY = C::kDown == 2 ? 3 : 4;
  static constexpr int kBlocks = (kTiles - 1) * C::kDown + kSpanX;
  // A strip's first round has no rows carried over from a previous one, and so yields this many outputs fewer.
  static constexpr int kLag = 8;

  // A block of V comes from 16 x 16 inputs. These windows move by 8, and serve kShare blocks each.
  static constexpr int kShare = C::kUp / 2;
  static constexpr int kInWords = 4 * ((kBlocks - 1) / kShare + 2);
  // Pitches are odd multiples of four words, which spreads the eight rows of a fragment over all banks.
  static constexpr int kInPitch = kInWords | 4, kOutPitch = kWidth / 2 | 4;
  // A full down filter reads V from shared memory, where a line holds an even row and the odd one after it.
  static constexpr int kVRow = 8 * kBlocks, kVPitch = 2 * kVRow | 4;

  // A warp's shared memory, in words. Only a full up filter reads input rows again in the next step.
  static constexpr int kOutAt = C::kFullUp ? 16 * kInPitch : 0;
  static constexpr int kVAt = greater(8 * kInPitch, kOutAt + kRows * kOutPitch);
  static constexpr int kWarpWords = kVAt + (C::kFullDown ? 24 * kVPitch : 0);
  static constexpr int kWarps = C::kFullDown ? 3 : 4;

  // Bands, in order: up along x and along y, or the 13 of a full filter; then down likewise, or 12.
  static constexpr int kUpY = kShare, kDownX = C::kFullUp ? 13 : 2 * kShare, kDownY = kDownX + kSpanX;
  static constexpr int kBands = C::kFullDown ? kDownX + 12 : kDownY + kSpanY;
  static constexpr int kSharedBytes = kBands * kWarp * sizeof(Pack) + kWarps * kWarpWords * 4;
  static_assert(kSharedBytes <= kSharedLimit && kWarps * kWarpWords >= 2 * 144 + 3 * 24,
                "the filters are staged there too");
};

// Where the strips start along one axis. Blocks of V are aligned to the blocks of signs.
struct StripOrigin {
  int input, output, block;  // Input and output are even, so that pairs of pixels are aligned words.
  int up_shift;              // Input k of a window meets V index m at tap k * up + up_shift - m.
  int down_shift;            // V index k meets output m at tap k - m * down - down_shift.

  StripOrigin() = default;
  StripOrigin(int up, int down, int pad, int sign_offset, bool even_input) {
    block = floor_div(sign_offset, kBlock);
    const int before = sign_offset - block * kBlock, position = -before - pad;
    down_shift = before % (2 * down);
    output = (down_shift - before) / down;
    input = -floor_div(-position, up) & ~int{even_input};
    up_shift = input * up - position;
  }
};

// Fragments hold a block's even rows first, so that a full filter can treat each parity as one matrix.
__device__ __forceinline__ int block_row(int index) { return index % 8 * 2 + index / 8; }

// The taps of the separable passes, as 16 bits will hold them.
struct RoundedTaps {
  float up_x[24], up_y[24], down[24];
};

// Rounds kCount taps, `stride` apart, from the middle outwards, and passes each one's error on to the next. That keeps
// their sum. Rounded one by one they would change an image's brightness, by 0.3% over StyleGAN3's layers.
template <class T, int kCount>
__device__ __forceinline__ void round_taps(float* out, const float* taps, int stride, float factor) {
  float error = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int at = (kCount / 2 + (i % 2 ? -(i + 1) / 2 : i / 2)) * stride;
    const float wanted = taps[at] * factor + error, rounded = widen(narrow<T>(wanted));
    out[at] = taps[at] == 0 ? 0.f : rounded;
    if (taps[at] != 0 && is_finite(rounded)) error = wanted - rounded;
  }
}

// The entry for output m and input k of a separable band.
template <class C>
__device__ __forceinline__ float separable_entry(int band, int m, int k, const RoundedTaps& taps, const StripOrigin& x,
                                                 const StripOrigin& y) {
  using S = Strip<C>;
  if (band < S::kDownX) {
    const bool along_x = band < S::kUpY;
    const int tap = k * C::kUp - kBlock * (band % S::kShare) + (along_x ? x.up_shift - m : y.up_shift - block_row(m));
    return unsigned(tap) < C::kUpTaps ? (along_x ? taps.up_x : taps.up_y)[tap] : 0.f;
  }
  const int tap = band < S::kDownY ? kBlock * (band - S::kDownX) + k - x.down_shift - m * C::kDown
                                   : kBlock * (band - S::kDownY) + block_row(k) - y.down_shift - m * C::kDown;
  return unsigned(tap) < C::kDownTaps ? taps.down[tap] : 0.f;
}

// A full filter has a band along x for each of its rows, as two right operands (halves) of 8 outputs each.
// Up: band 2 s + p takes the inputs s rows down to the rows of V with parity p, and band 12 is s = 6, p = 1. The halves
// are those of a block.
// Down: the halves are the two blocks that eight outputs reach over.
// Fills a lane's fragment: output r, at the inputs q, q + 1, q + 8 and q + 9 of each half.
template <class C>
__device__ __forceinline__ void full_entries(float (&entries)[8], int band, int r, int q, const float* taps,
                                             const StripOrigin& x, const StripOrigin& y, float gain) {
  const int row = C::kFullUp ? (band < 12 ? band / 2 * 2 - band % 2 : 11) + y.up_shift : band - Strip<C>::kDownX;
  // Keep the lane's share of the column outside the loop. Inside it, nvcc 12.1 loses the `- r` for the first half.
  const int first = C::kFullUp ? 2 * q - r + x.up_shift : q - 2 * r - x.down_shift;
  constexpr int kInputStep = C::kFullUp ? 2 : 1, kHalfStep = C::kFullUp ? -8 : kBlock;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int column = first + (i / 4 * kHalfStep + (i % 4 / 2 * 8 + i % 2) * kInputStep);
    entries[i] = unsigned(row) < 12 && unsigned(column) < 12 ? taps[row * 12 + column] * gain : 0.f;
  }
}

// `scratch` is free again on return. up_taps.gain is the whole gain from input to V.
template <class T, class C>
__device__ __forceinline__ void build_bands(Pack* bands, float* scratch, const Taps<float>& up_taps,
                                            const Taps<float>& down_taps, const StripOrigin& x, const StripOrigin& y) {
  using S = Strip<C>;
  float *const up = scratch, *const down = scratch + 144;
  for (int i = threadIdx.x; i < (C::kFullUp || C::kFullDown ? 144 : 24); i += S::kWarps * kWarp) {
    up[i] = C::kFullUp ? up_taps.at(i / 12, i % 12) : up_taps.factor(i);
    down[i] = C::kFullDown ? down_taps.at(i / 12, i % 12) : down_taps.factor(i);
  }
  __syncthreads();
  const float scale = C::kFullUp ? 1.f : safe_scale<C::kUp, C::kUpTaps>(up), gain = up_taps.gain / scale;
  RoundedTaps& rounded = *reinterpret_cast<RoundedTaps*>(scratch + 2 * 144);
  const int phase = threadIdx.x % C::kUp;
  if (!C::kFullUp && threadIdx.x < 2 * C::kUp) {
    const bool along_x = threadIdx.x < C::kUp;
    round_taps<T, C::kUpTaps / C::kUp>((along_x ? rounded.up_x : rounded.up_y) + phase, up + phase, C::kUp,
                                       along_x ? scale : gain);
  }
  if (!C::kFullDown && threadIdx.x == kWarp) round_taps<T, C::kDownTaps>(rounded.down, down, 1, 1.f);
  __syncthreads();
  const int lane = threadIdx.x % kWarp, r = lane / 4, q = lane % 4 * 2;
#pragma unroll 1
  for (int band = threadIdx.x / kWarp; band < S::kBands; band += S::kWarps) {
    float entries[8];
    if (band < S::kDownX ? C::kFullUp : C::kFullDown) {
      full_entries<C>(entries, band, r, q, C::kFullUp ? up : down, x, y, C::kFullUp ? gain : 1.f);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        entries[i] = separable_entry<C>(band, r + i % 4 / 2 * 8, q + i / 4 * 8 + i % 2, rounded, x, y);
      }
    }
    bands[band * kWarp + lane] = pack<T>(entries);
  }
  __syncthreads();
}

}  // namespace fusedops
