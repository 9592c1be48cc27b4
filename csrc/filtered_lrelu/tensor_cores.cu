// filtered_lrelu on tensor cores, for 16-bit [N, C, H, W] images of any strides, on sm_80 and later.
//   V = clip(leak(gain * upsample(x + bias))),  y = downsample(V)      (filtered_lrelu.h has the details)
//
// A strip is a column of one plane, a few dozen outputs wide. Each warp works alone down one strip, a round of 8 or 16
// output rows at a time. A block of V is 16 x 16 of its elements. A band is a filter written as a matrix (bands.cuh),
// so that filtering one axis is a matrix product, which the mma instruction computes.
//
// An mma result, packed to 16 bits, already has the layout of the next product's transposed right operand. With the
// bands as left operands, the four passes of two separable filters therefore chain in registers, and alternate axes:
//   input [y, x] -> [V x, y] -> V [V y, V x] -> [out x, V y] -> output [out y, out x].
// A full filter, one that is not separable, is a sum of products along x, one for each row of taps. There the image is
// the left operand. It passes through shared memory, from where ldmatrix can load it starting at any row.
#include "filtered_lrelu/grid.cuh"
#include "filtered_lrelu/overflow.cuh"
#include "filtered_lrelu/routes.h"
#include "filtered_lrelu/strip_io.cuh"

namespace fusedops {
inline namespace tensor_cores {

template <class T>
struct Job {
  Planes<T> y, x;
  Taps<float> up, down;
  const void* bias;
  bool bias_is_float32, make_finite;
  float input_scale;
  LeakyClip<float> activation;
  int pad_x, pad_y;
  StripOrigin origin_x, origin_y;
  int rounds;      // Of one strip.
  PieceGrid grid;  // Of strips.
};

#if FUSEDOPS_TENSOR_CORES

// A 16 x 8 product in float32, and its two halves of eight rows as pairs.
template <class T>
struct Product {
  float sum[4] = {};

  __device__ __forceinline__ Product& add(const Pack& left, uint32_t right0, uint32_t right1) {
    mma<kIsBrain<T>>(sum, left.word, right0, right1);
    return *this;
  }
  __device__ __forceinline__ void split(uint32_t& upper, uint32_t& lower) const {
    upper = make_pair<T>(sum[0], sum[1]);
    lower = make_pair<T>(sum[2], sum[3]);
  }
};

// The passes, and what they carry from step to step. v[j][2 h + p] is half h of block j's rows of parity p.
template <class T, class C>
struct Passes {
  using S = Strip<C>;
  using Blocks = uint32_t[S::kBlocks][4];
  const Pack* bands;  // This lane's fragment of band 0.
  uint32_t* shared;
  int lane;
  uint32_t wide[2][S::kBlocks][2] = {};              // The last two batches of input rows, upsampled along x.
  uint32_t narrow[S::kSpanY][S::kTiles][2][2] = {};  // Rows of blocks, downsampled along x: [row][tile][parity][half].

  __device__ __forceinline__ Pack band(int index) const { return bands[index * kWarp]; }

  // Takes the next eight input rows. `slot` alternates.
  template <class Reader>
  __device__ __forceinline__ void take_input(Reader& reader, int slot) {
    reader.stage(shared + (C::kFullUp ? slot * 8 * S::kInPitch : 0));
    if constexpr (!C::kFullUp) {
      const uint32_t* const row = shared + lane / 4 * S::kInPitch + lane % 4;
      const Pack along_x[2] = {band(0), band(S::kShare - 1)};
#pragma unroll
      for (int j = 0; j < S::kBlocks; ++j) {
        wide[0][j][0] = wide[1][j][0], wide[0][j][1] = wide[1][j][1];
        const int window = j / S::kShare * 4;
        Product<T>().add(along_x[j % S::kShare], row[window], row[window + 4]).split(wide[1][j][0], wide[1][j][1]);
      }
    }
  }

  __device__ __forceinline__ void upsample(int step, Blocks& v) const {
    if constexpr (!C::kFullUp) {
      const Pack along_y = band(S::kUpY + step % S::kShare);
#pragma unroll
      for (int i = 0; i < 2 * S::kBlocks; ++i) {
        const int j = i / 2, half = i % 2;
        Product<T>().add(along_y, wide[0][j][half], wide[1][j][half]).split(v[j][2 * half], v[j][2 * half + 1]);
      }
    } else {
      Pack taps[13];
#pragma unroll
      for (int i = 0; i < 13; ++i) taps[i] = band(i);
      // The sixteen rows of a product are the same eight rows of two neighbouring blocks.
      const SharedAddress column = shared_address(shared) + (lane / 8 % 2 + lane / 16) * 16;
#pragma unroll
      for (int j = 0; j < S::kBlocks; j += 2) {
        Product<T> out[4];
#pragma unroll
        for (int shift = 0; shift < 7; ++shift) {
          Pack rows;
          load_matrices(rows.word, column + ((8 * step + lane % 8 + shift) % 16 * S::kInPitch * 4 + j * 16));
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            if (shift == 6 && i % 2 == 0) continue;
            const Pack& right = taps[lesser(2 * shift + i % 2, 12)];
            out[i].add(rows, right.word[i / 2 * 2], right.word[i / 2 * 2 + 1]);
          }
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          uint32_t beyond;
          out[i].split(v[j][i], j + 1 < S::kBlocks ? v[lesser(j + 1, S::kBlocks - 1)][i] : beyond);
        }
      }
    }
  }

  __device__ __forceinline__ void take_blocks(int step, const Blocks& v) {
    if constexpr (!C::kFullDown) {
      Product<T> out[S::kTiles][2];
#pragma unroll
      for (int i = 0; i < S::kSpanX; ++i) {
        const Pack along_x = band(S::kDownX + i);
#pragma unroll
        for (int t = 0; t < 2 * S::kTiles; ++t) {
          const int j = t / 2 * C::kDown + i;
          out[t / 2][t % 2].add(along_x, v[j][t % 2], v[j][2 + t % 2]);
        }
      }
#pragma unroll
      for (int t = 0; t < 2 * S::kTiles; ++t) {
#pragma unroll
        for (int i = 0; i < 2 * (S::kSpanY - 1); ++i)
          narrow[i / 2][t / 2][t % 2][i % 2] = narrow[i / 2 + 1][t / 2][t % 2][i % 2];
        uint32_t (&last)[2] = narrow[S::kSpanY - 1][t / 2][t % 2];
        out[t / 2][t % 2].split(last[0], last[1]);
      }
    } else {
      // Shared memory holds three rows of blocks of V. The last row of the previous round moves to the front.
      uint32_t* const lines = shared + S::kVAt;
      if (step == 0) {
#pragma unroll
        for (int i = lane; i < 2 * S::kVPitch; i += kWarp) {
          reinterpret_cast<Pack*>(lines)[i] = reinterpret_cast<const Pack*>(lines + 16 * S::kVPitch)[i];
        }
      }
      uint32_t* const to = lines + (8 + 8 * step + lane / 4) * S::kVPitch + lane % 4;
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4 * S::kBlocks; ++i) to[i % 2 * S::kVRow + i / 2 * 4] = v[i / 4][i % 4];
    }
  }

  // Leaves a round's outputs in shared memory, and returns them.
  __device__ __forceinline__ const uint32_t* downsample(int down_shift_y) const {
    Product<T> out[2 * S::kTiles];
    __syncwarp();
    if constexpr (!C::kFullDown) {
#pragma unroll
      for (int i = 0; i < S::kSpanY; ++i) {
        const Pack along_y = band(S::kDownY + i);
#pragma unroll
        for (int t = 0; t < 2 * S::kTiles; ++t)
          out[t].add(along_y, narrow[i][t / 2][0][t % 2], narrow[i][t / 2][1][t % 2]);
      }
    } else {
      const SharedAddress line = shared_address(shared + S::kVAt) + (lane % 16 * S::kVPitch * 4 + lane / 16 * 16);
#pragma unroll
      for (int tap = 0; tap < 12; ++tap) {
        const Pack taps = band(S::kDownX + tap);
        const unsigned row = tap + down_shift_y;
#pragma unroll
        for (int j = 0; j < S::kBlocks; ++j) {
          Pack rows;
          load_matrices(rows.word, line + (row / 2 * S::kVPitch + row % 2 * S::kVRow + 8 * j) * 4);
          if (j > 0) out[greater(j - 1, 0)].add(rows, taps.word[2], taps.word[3]);
          if (j < 2 * S::kTiles) out[lesser(j, 2 * S::kTiles - 1)].add(rows, taps.word[0], taps.word[1]);
        }
      }
    }
    uint32_t* const to = shared + S::kOutAt + lane / 4 * S::kOutPitch + lane % 4;
#pragma unroll
    for (int t = 0; t < 2 * S::kTiles; ++t) {
      uint32_t unused;
      out[t].split(to[4 * t], S::kRows == 16 ? to[8 * S::kOutPitch + 4 * t] : unused);
    }
    __syncwarp();
    return shared + S::kOutAt;
  }
};

// One warp's share of the work.
template <class C>
struct Place {
  using S = Strip<C>;
  TileGrid::Position at;
  int64_t plane;
  int v_top, v_left, top, left, end;  // Its corner in V, and its outputs.
  int blocks_down, blocks_across;     // The blocks of signs that it writes. The next strips write those beyond.

  template <class T>
  __device__ __forceinline__ Place(const Job<T>& job, int strip) : at(job.grid.locate(strip)) {
    const int height = job.rounds * S::kRows - S::kLag;
    plane = int64_t{at.n} * job.grid.deep.divisor + at.c;
    v_top = at.y * height * C::kDown, v_left = at.x * S::kWidth * C::kDown;
    top = job.origin_y.output + at.y * height, left = job.origin_x.output + at.x * S::kWidth;
    end = lesser(top + height, job.y.height);
    blocks_down = at.y + 1 < job.grid.down.divisor ? height * C::kDown / kBlock : 2 * job.rounds;
    blocks_across = at.x + 1 < job.grid.across.divisor ? S::kWidth * C::kDown / kBlock : S::kBlocks;
  }
};

template <class T>
__device__ __forceinline__ float bias_of(const Job<T>& job, int channel) {
  return job.bias ? load_parameter<T>(job.bias, job.bias_is_float32, channel) : 0.f;
}

template <class T, class C, SignMode kMode>
__device__ __forceinline__ void mend_overflow(const Job<T>& job, const Place<C>& place) {
  const Signs& signs = job.activation.signs;
  const TileGrid::Position& at = place.at;
  const ExactPlane<T, C> exact = {job.x,
                                  job.x.plane(at.n, at.c),
                                  job.up,
                                  job.down,
                                  job.activation,
                                  plane_cells(signs, place.plane),
                                  job.up.gain * job.input_scale,
                                  bias_of(job, at.c),
                                  job.pad_x,
                                  job.pad_y};
  const Rectangle outputs = {greater(place.top, 0), place.end, greater(place.left, 0),
                             lesser(place.left + Strip<C>::kWidth, job.y.width)};
  const bool mended = exact.mend_outputs(job.y, job.y.plane(at.n, at.c), outputs);
  if (kMode != SignMode::kWrite || !__any_sync(kAllLanes, mended)) return;
  const int top = place.v_top / kBlock, left = place.v_left / kBlock;
  exact.mend_signs(
      {top, lesser(top + place.blocks_down, signs.blocks_y), left, lesser(left + place.blocks_across, signs.blocks_x)});
}

#endif  // FUSEDOPS_TENSOR_CORES

// The launch bounds ask for 2 or 3 resident blocks. With more, prefetched rows would spill from registers to memory,
// and spilling a value waits for its load.
template <class T, class C, SignMode kMode, bool kPaired>
__global__ void __launch_bounds__(Strip<C>::kWarps* kWarp, C::kDown == 4 ? 2 : 3) strip_kernel(const Job<T> job) {
#if FUSEDOPS_TENSOR_CORES
  using S = Strip<C>;
  Pack* const bands = reinterpret_cast<Pack*>(shared_memory());
  uint32_t* const scratch = reinterpret_cast<uint32_t*>(bands + S::kBands * kWarp);
  build_bands<T, C>(bands, reinterpret_cast<float*>(scratch), job.up, job.down, job.origin_x, job.origin_y);

  // The shuffle tells the compiler that `warp`, and all that is derived from it, is the same in every lane.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0), lane = threadIdx.x % kWarp;
  const int strip = blockIdx.x * S::kWarps + warp;
  if (strip >= job.grid.blocks) return;
  const Place<C> place(job, strip);
  const TileGrid::Position& at = place.at;

  RowReader<T, C, kPaired> reader(job.x, job.x.plane(at.n, at.c), job.origin_y.input + place.v_top / C::kUp,
                                  job.origin_x.input + place.v_left / C::kUp, job.input_scale, bias_of(job, at.c),
                                  job.make_finite);
  reader.fetch();
  BlockActivation<T, S::kBlocks, kMode> activation(job.activation.signs, place.plane,
                                                   job.origin_y.block + place.v_top / kBlock,
                                                   job.origin_x.block + place.v_left / kBlock, place.blocks_down,
                                                   place.blocks_across, job.activation.slope, job.activation.clamp);
  uint32_t spoilt = 0;
  Passes<T, C> passes = {bands + lane, scratch + warp * S::kWarpWords, lane};
  passes.take_input(reader, 0);

#pragma unroll 1
  for (int row = place.top - S::kLag; row < place.end; row += S::kRows) {
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      if (step % S::kShare == 0) passes.take_input(reader, 1 - step);
      uint32_t v[S::kBlocks][4];
      passes.upsample(step, v);
      activation.apply(v);
      passes.take_blocks(step, v);
    }
    const uint32_t* const outputs = passes.downsample(job.origin_y.down_shift);
    write_rows<T, C, kPaired>(job.y, job.y.plane(at.n, at.c), row, place.left, greater(place.top, 0), place.end,
                              outputs, spoilt);
  }
  if constexpr (!kIsBrain<T>) {
    __syncwarp();
    // The shuffle makes the compiler work out the place again, instead of keeping it in registers through the loop.
    const int again = __shfl_sync(kAllLanes, strip, 0);
    if (__any_sync(kAllLanes, spoilt & 0x7fff7fffu)) mend_overflow<T, C, kMode>(job, Place<C>(job, again));
  }
#endif
}

template <class T, class C, bool kPaired>
auto kernel_for(SignMode mode) {
  return mode == SignMode::kNone    ? strip_kernel<T, C, SignMode::kNone, kPaired>
         : mode == SignMode::kWrite ? strip_kernel<T, C, SignMode::kWrite, kPaired>
                                    : strip_kernel<T, C, SignMode::kRead, kPaired>;
}

template <class T, class C>
Status run(const FilteredLreluParams& params, Stream stream) {
  using S = Strip<C>;
  const bool clamped = is_clamped(params);
  Job<T> job;
  job.y = Planes<T>(params.y);
  job.x = Planes<T>(params.x);
  // With a clamp, x and the bias are halved so that their sum stays finite. Gradients are not halved, since small
  // values would lose a bit.
  job.input_scale = clamped && params.bias ? 0.5f : 1.f;
  job.make_finite = clamped && !params.keep_nan;
  job.up = Taps<float>(params.up_filter, params.flip, params.gain * C::kUp * C::kUp / job.input_scale);
  job.down = Taps<float>(params.down_filter, params.flip, 1);
  job.bias = params.bias;
  job.bias_is_float32 = params.bias_is_float32;
  job.activation = LeakyClip<float>(params);
  job.pad_x = params.pad_x, job.pad_y = params.pad_y;
  job.origin_x = StripOrigin(C::kUp, C::kDown, params.pad_x, params.signs.offset_x, true);
  job.origin_y = StripOrigin(C::kUp, C::kDown, params.pad_y, params.signs.offset_y, false);

  // Each strip recomputes the filter's first rows and each block builds the bands, so tall strips waste less. They are
  // shortened only to give the GPU enough of them.
  const int64_t enough = int64_t{30} * params.processors;  // Strips: about twice as many as run at once.
  const Dims& size = params.y.size;
  const int64_t across = ceil_div(size.w - job.origin_x.output, S::kWidth), rows = size.h - job.origin_y.output;
  int most_rounds = 48;
  const auto strips_down = [&](int rounds) { return ceil_div(rows, rounds * S::kRows - S::kLag); };
  while (most_rounds > 3 && strips_down(most_rounds) * across * size.c * size.n < enough) most_rounds /= 2;
  job.rounds = ceil_div(even_part(rows, most_rounds * S::kRows - S::kLag) + S::kLag, S::kRows);
  job.grid = PieceGrid(across, strips_down(job.rounds), params.y);
  if (job.grid.blocks > INT32_MAX - S::kWarps) return kTooLarge;
  const auto kernel = has_paired_rows(job.x) && has_paired_rows(job.y) ? kernel_for<T, C, true>(params.signs.mode)
                                                                       : kernel_for<T, C, false>(params.signs.mode);
  return launch(kernel, ceil_div(job.grid.blocks, S::kWarps), S::kWarps * kWarp, S::kSharedBytes, stream, job);
}

}  // namespace tensor_cores

Status run_on_tensor_cores(const FilteredLreluParams& params, Stream stream) {
  return with_config<6>(params, [&](auto config) {
    using C = decltype(config);
    if constexpr (C::kUp == 1 || C::kDown == 1) {
      return kNotFused;
    } else {
      return params.dtype == DType::kFloat16 ? run<Half, C>(params, stream) : run<BFloat16, C>(params, stream);
    }
  });
}

}  // namespace fusedops
