// filtered_lrelu in float32 arithmetic on ordinary cores: for float32 data, and for GPUs before sm_80.
//
// A group of threads moves down a strip of one plane, 16 rows of V at a time, and each thread keeps to two columns of
// V. Passes along y therefore run in its registers, with what they carry from chunk to chunk; only the passes along x
// go through shared memory. Narrow planes lie side by side in a block.
#include <float.h>

#include "common/dynamic.cuh"
#include "common/fir.cuh"
#include "common/tile.cuh"
#include "filtered_lrelu/routes.h"
#include "filtered_lrelu/signs.cuh"

namespace fusedops {
inline namespace cores {

// A multiple of the groups that StyleGAN3's float32 layers need: 48, 64 and 96.
constexpr int kThreads = 192;
// Six inputs reach an element of V. A seventh, with zeros in the weights, makes the phase a matter of data.
constexpr int kReach = 7;
// An output is complete this many rows after the chunk that it starts in.
constexpr int kLag = 5;
constexpr int kFullTaps = 12;

// The dtype matters only to the first load and the last store, so it is not worth a kernel each.
struct AnyImage {
  char* data;
  Dims stride;  // In bytes.
  int height, width;

  AnyImage(const Image& image, int64_t bytes)
      : data(static_cast<char*>(image.data)),
        stride{image.stride.n * bytes, image.stride.c * bytes, image.stride.h * bytes, image.stride.w * bytes},
        height(static_cast<int>(image.size.h)),
        width(static_cast<int>(image.size.w)) {}
};

struct Job {
  DType dtype;
  AnyImage y, x;
  Taps<float> up, down;
  const void* bias;
  bool bias_is_float32;
  float input_limit;  // NaN for none.
  LeakyClip<float> activation;
  int pad_x, pad_y, width, height, chunks;  // The last three are a strip's.
  Divider group;
  TileGrid grid;  // Of strips.
};

template <class C>
struct Shared {
  static constexpr int kInputs = kBlock / C::kUp, kOutputs = kBlock / C::kDown, kWindow = kInputs + kReach - 1;
  // Separable: [phase of the row][input row]. Full: [input column][column of the pair][parity of the row][input row].
  alignas(16) float up[C::kFullUp ? kReach * 4 : C::kUp][8];
  alignas(16) float down[C::kFullDown ? kFullTaps : 1][C::kDownTaps];  // A full filter is stored by columns.
  float taps[C::kUpTaps];
  float input[C::kFullUp ? kWindow : kInputs][kThreads];
  Words<2> pairs[C::kFullDown ? kBlock : kOutputs][kThreads];  // V, or V downsampled along y.
};

using Chunk = float[kBlock][2];

template <class C>
struct Thread {
  using S = Shared<C>;
  S& shared;
  int source;                              // Where this thread's inputs start in a row of shared.input.
  float along_x[2][kReach] = {};           // Its weights for them.
  float window[S::kWindow][2] = {};        // Input rows upsampled along x; for a full filter, its own input column.
  float sums[kLag + S::kOutputs][2] = {};  // Outputs in the making. A full filter uses one of each two.

  __device__ __forceinline__ void slide_window() {
#pragma unroll
    for (int i = 0; i < 2 * (kReach - 1); ++i) window[i / 2][i % 2] = window[S::kInputs + i / 2][i % 2];
  }

  __device__ __forceinline__ void share_input(const float (&rows)[S::kInputs]) {
    if constexpr (C::kFullUp) {
      slide_window();
#pragma unroll
      for (int i = 0; i < S::kInputs; ++i) window[kReach - 1 + i][0] = rows[i];
#pragma unroll
      for (int i = 0; i < S::kWindow; ++i) shared.input[i][threadIdx.x] = window[i][0];
    } else {
#pragma unroll
      for (int i = 0; i < S::kInputs; ++i) shared.input[i][threadIdx.x] = rows[i];
    }
  }

  __device__ __forceinline__ void upsample_x() {
    if constexpr (!C::kFullUp) {
      slide_window();
#pragma unroll
      for (int i = 0; i < S::kInputs; ++i) {
        float (&out)[2] = window[kReach - 1 + i];
        out[0] = out[1] = 0;
#pragma unroll
        for (int k = 0; k < kReach; ++k) {
          const float value = shared.input[i][source + k];
          out[0] += along_x[0][k] * value;
          out[1] += along_x[1][k] * value;
        }
      }
    }
  }

  // Adds to one column of the chunk, from rows whose phases have the weights weights[0], weights[1], ...
  template <class Rows>
  __device__ __forceinline__ static void add_column(Chunk& v, int column, const float (*weights)[8], Rows rows) {
#pragma unroll
    for (int phase = 0; phase < C::kUp; ++phase) {
      float taps[8];
      read_weights(weights[phase], taps);
#pragma unroll
      for (int i = 0; i < S::kInputs; ++i) {
#pragma unroll
        for (int k = 0; k < kReach; ++k) v[i * C::kUp + phase][column] += taps[k] * rows(i + k);
      }
    }
  }

  __device__ __forceinline__ void upsample_y(Chunk& v) const {
    if constexpr (C::kFullUp) {
#pragma unroll 1
      for (int k = 0; k < kReach; ++k) {
        float rows[S::kWindow];
#pragma unroll
        for (int i = 0; i < S::kWindow; ++i) rows[i] = shared.input[i][source + k];
#pragma unroll
        for (int e = 0; e < 2; ++e) add_column(v, e, shared.up + 4 * k + 2 * e, [&](int i) { return rows[i]; });
      }
    } else {
#pragma unroll
      for (int e = 0; e < 2; ++e) add_column(v, e, shared.up, [&](int i) { return window[i][e]; });
    }
  }

  // Adds row `row` of the chunk to the outputs that it reaches.
  __device__ __forceinline__ void spread(int row, int column, float value, const float (&taps)[C::kDownTaps]) {
#pragma unroll
    for (int i = 0; i <= kLag; ++i)
      sums[row / C::kDown + kLag - i][column] += taps[row % C::kDown + i * C::kDown] * value;
  }

  __device__ __forceinline__ void retire_outputs() {
#pragma unroll
    for (int i = 0; i < kLag + S::kOutputs; ++i) {
#pragma unroll
      for (int e = 0; e < 2; ++e) sums[i][e] = i < kLag ? sums[lesser(i, kLag - 1) + S::kOutputs][e] : 0.f;
    }
  }

  __device__ __forceinline__ void share_chunk(const Chunk& v) {
    if constexpr (C::kFullDown) {
#pragma unroll
      for (int i = 0; i < kBlock; ++i) shared.pairs[i][threadIdx.x] = pack<float, 2>(v[i]);
    } else {
      float taps[C::kDownTaps];
      read_weights(shared.down[0], taps);
#pragma unroll
      for (int i = 0; i < 2 * kBlock; ++i) spread(i / 2, i % 2, v[i / 2][i % 2], taps);
#pragma unroll
      for (int i = 0; i < S::kOutputs; ++i) shared.pairs[i][threadIdx.x] = pack<float, 2>(sums[i]);
      retire_outputs();
    }
  }

  // The outputs that this chunk completes, in the column whose V starts at pair `first` of a row.
  __device__ __forceinline__ void finish(int first, float (&out)[S::kOutputs]) {
    float taps[C::kDownTaps], pair[2];
    if constexpr (C::kFullDown) {
#pragma unroll 1
      for (int k = 0; k < kFullTaps / 2; ++k) {
        float next_taps[kFullTaps];
        read_weights(shared.down[2 * k], taps);
        read_weights(shared.down[2 * k + 1], next_taps);
#pragma unroll
        for (int i = 0; i < kBlock; ++i) {
          unpack<float>(Words<2>(shared.pairs[i][first + k]), pair);
          spread(i, 0, pair[0], taps);
          spread(i, 0, pair[1], next_taps);
        }
      }
#pragma unroll
      for (int i = 0; i < S::kOutputs; ++i) out[i] = sums[i][0];
      retire_outputs();
    } else {
      read_weights(shared.down[0], taps);
#pragma unroll
      for (int i = 0; i < S::kOutputs; ++i) {
        out[i] = 0;
#pragma unroll
        for (int k = 0; k < C::kDownTaps / 2; ++k) {
          unpack<float>(Words<2>(shared.pairs[i][first + k]), pair);
          out[i] += pair[0] * taps[2 * k];
          out[i] += pair[1] * taps[2 * k + 1];
        }
      }
    }
  }
};

// Fills in the weights, and returns what the upsampled values must be multiplied by to undo their scaling.
// Input k meets element 0 of V at tap k * up + shift.
template <class C>
__device__ __forceinline__ float set_weights(const Job& job, Thread<C>& thread, int shift_x, int shift_y) {
  Shared<C>& shared = thread.shared;
  const int i = threadIdx.x;
  if (i < (C::kFullDown ? kFullTaps * kFullTaps : C::kDownTaps)) {
    shared.down[i / C::kDownTaps][i % C::kDownTaps] =
        C::kFullDown ? job.down.at(i % kFullTaps, i / kFullTaps) : job.down.factor(i);
  }
  if constexpr (C::kFullUp) {
    for (int j = i; j < kReach * 4 * 8; j += kThreads) {
      const int row = j % 8 * 2 + shift_y - j / 8 % 2, column = j / 32 * 2 + shift_x - j / 16 % 2;
      shared.up[j / 8][j % 8] = row < 0 || column < 0 ? 0.f : job.up.at(row, column);
    }
    return 1.f;
  } else {
    if (i < C::kUpTaps) shared.taps[i] = job.up.factor(i);
    __syncthreads();
    const float scale = safe_scale<C::kUp, C::kUpTaps>(shared.taps);
    const auto weight = [&](int tap) { return unsigned(tap) < C::kUpTaps ? scale * shared.taps[tap] : 0.f; };
    if (i < C::kUp * 8) shared.up[i / 8][i % 8] = weight(i % 8 * C::kUp + shift_y - i / 8);
#pragma unroll
    for (int j = 0; j < 2 * kReach; ++j) thread.along_x[j % 2][j / 2] = weight(j / 2 * C::kUp + shift_x - j % 2);
    return 1.f / (scale * scale);
  }
}

// The chunk's first element is (row, column) of V. States are saved only if `owned`.
__device__ __forceinline__ void activate(const LeakyClip<float>& activation, Chunk& v, float gain, uint16_t* cells,
                                         int row, int column, bool owned) {
  const float negative_gain = gain * activation.slope;
  // Gain and slope in one product: an overflow times a slope of zero would be NaN.
  const auto apply = [&](float& value) -> unsigned {
    const bool negative = value < 0;
    value *= negative ? negative_gain : gain;
    const bool clipped = fabsf(value) > activation.clamp;
    if (clipped) value = copysignf(activation.clamp, value);
    return clipped ? kClipped : negative ? kNegative : 0;
  };
  if (activation.signs.mode == SignMode::kNone) {
#pragma unroll
    for (int i = 0; i < 2 * kBlock; ++i) apply(v[i / 2][i % 2]);
  } else if (activation.signs.mode == SignMode::kRead) {
#pragma unroll
    for (int i = 0; i < 2 * kBlock; ++i) {
      v[i / 2][i % 2] = activation.replay(v[i / 2][i % 2] * gain, cells, row + i / 2, column + i % 2);
    }
  } else {
    // A cell has this thread's columns and those of the thread four lanes away.
    const int half = column % kBlock / 8;
    cells += block_offset(activation.signs, row / kBlock, column / kBlock) + column % 8 / 2;
#pragma unroll
    for (int r = 0; r < kBlock / 2; ++r) {
      unsigned states = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) states |= apply(v[2 * r + i % 2][i / 2]) << 2 * (i / 2 * 4 + i % 2);
      states <<= 4 * half;
      states |= __shfl_xor_sync(kAllLanes, states, 4);
      if (owned && half == r % 2) cells[4 * r] = static_cast<uint16_t>(states);
    }
  }
}

template <class C>
__global__ void __launch_bounds__(kThreads, 2) cores_kernel(const Job job) {
  using S = Shared<C>;
  int slot = threadIdx.x;
  const int lane = job.group.peel(slot), slots = job.group.quotient(kThreads);
  // Spare threads keep step with the others, on strip 0, and write nothing.
  const int strip = blockIdx.x * slots + slot;
  const bool real = slot < slots && strip < job.grid.blocks;
  const TileGrid::Position at = job.grid.locate(real ? strip : 0);
  const int top = at.y * job.height, left = at.x * job.width, base = real ? slot * job.group.divisor : 0;

  // The last lanes of a group only fetch input, and repeat the last column of V that an output needs.
  const int position = 2 * lesser(lane, (job.width + kLag) * C::kDown / 2 - 1) - job.pad_x;
  const int first_x = -floor_div(job.pad_x, int{C::kUp}), first_y = -floor_div(job.pad_y, int{C::kUp});
  const int own_x = -floor_div(-position, int{C::kUp});
  Thread<C> thread = {*reinterpret_cast<S*>(shared_memory()), base + own_x - first_x};
  // Inputs are halved, which keeps x + bias finite.
  const float gain =
      2 * job.up.gain * set_weights(job, thread, own_x * C::kUp - position, first_y * C::kUp + job.pad_y);

  // The first chunks only fill the window, so that it starts at first_y for chunk 0.
  constexpr int kFilling = ceil_div(kReach - 1, S::kInputs);
  int row = first_y + top * C::kDown / C::kUp + kReach - 1 - kFilling * S::kInputs;
  const int column = first_x + left * C::kDown / C::kUp + lane;
  const unsigned height = unsigned(column) < unsigned(job.x.width) ? job.x.height : 0;
  const char* from =
      job.x.data + (at.n * job.x.stride.n + at.c * job.x.stride.c + row * job.x.stride.h + column * job.x.stride.w);
  uint32_t ahead[S::kInputs];  // As bits: converting would wait for the load.
  const auto fetch = [&] {
#pragma unroll
    for (int i = 0; i < S::kInputs; ++i, from += job.x.stride.h) {
      const bool inside = unsigned(row + i) < height, wide = job.dtype == DType::kFloat32;
      ahead[i] = 0;
      if (inside && wide) ahead[i] = __ldg(reinterpret_cast<const uint32_t*>(from));
      if (inside && !wide) ahead[i] = __ldg(reinterpret_cast<const uint16_t*>(from));
    }
  };
  fetch();
  float bias = 0;
  with_storage<float>(job.dtype, [&](auto element) {
    if (job.bias) bias = 0.5f * load_parameter<decltype(element)>(job.bias, job.bias_is_float32, at.c);
  });

  const Signs& signs = job.activation.signs;
  uint16_t* const cells = plane_cells(signs, int64_t{at.n} * job.grid.deep.divisor + at.c);
  const int v_column = left * C::kDown + 2 * lane;
  const int owned_x = at.x + 1 < job.grid.across.divisor ? (left + job.width) * C::kDown : signs.blocks_x * kBlock;
  const int owned_y = at.y + 1 < job.grid.down.divisor ? (top + job.height) * C::kDown : signs.blocks_y * kBlock;
  const bool makes_output = real && lane < lesser(job.width, job.y.width - left);
  const unsigned rows = lesser(job.height, job.y.height - top);
  char* const corner = job.y.data + (at.n * job.y.stride.n + at.c * job.y.stride.c + top * job.y.stride.h +
                                     (left + lane) * job.y.stride.w);

#pragma unroll 1
  for (int chunk = -kFilling; chunk < job.chunks; ++chunk) {
    float inputs[S::kInputs];
    with_storage<float>(job.dtype, [&](auto element) {
#pragma unroll
      for (int i = 0; i < S::kInputs; ++i) {
        float pixel[2];
        Codec<decltype(element)>::unpack(ahead + i, pixel);
        // fmin and fmax of two NaNs is NaN, so a NaN limit changes nothing.
        const float limited = fminf(fmaxf(0.5f * pixel[0] + bias, -job.input_limit), job.input_limit);
        inputs[i] = unsigned(row + i) < height ? limited : 0.f;
      }
    });
    thread.share_input(inputs);
    row += S::kInputs;
    fetch();
    __syncthreads();

    thread.upsample_x();
    if (chunk >= 0) {
      Chunk v = {};
      thread.upsample_y(v);
      const int v_row = top * C::kDown + chunk * kBlock;
      activate(job.activation, v, gain, cells, v_row, v_column, real && v_row < owned_y && v_column < owned_x);
      thread.share_chunk(v);
    }
    __syncthreads();

    if (chunk < 0 || !makes_output) continue;
    float out[S::kOutputs];
    thread.finish(base + lane * C::kDown / 2, out);
    with_storage<float>(job.dtype, [&](auto element) {
      using T = decltype(element);
      const int first = chunk * S::kOutputs - kLag;
      char* to = corner + first * job.y.stride.h;
#pragma unroll
      for (int i = 0; i < S::kOutputs; ++i, to += job.y.stride.h) {
        if (unsigned(first + i) < rows) *reinterpret_cast<T*>(to) = narrow<T>(out[i]);
      }
    });
  }
}

template <class C>
Status run(const FilteredLreluParams& params, Stream stream) {
  static_assert(sizeof(Shared<C>) <= kSharedLimit);
  const int element_bytes = params.dtype == DType::kFloat32 ? 4 : 2;
  Job job = {params.dtype,
             AnyImage(params.y, element_bytes),
             AnyImage(params.x, element_bytes),
             Taps<float>(params.up_filter, params.flip, params.gain * C::kUp * C::kUp),
             Taps<float>(params.down_filter, params.flip, 1),
             params.bias,
             params.bias_is_float32,
             is_clamped(params) && !params.keep_nan ? FLT_MAX : NAN,
             LeakyClip<float>(params),
             params.pad_x,
             params.pad_y};

  // A plane of several strips is cut at blocks of signs. Strips of 128 rows lose 6% to their lag.
  constexpr int kStep = kBlock / C::kDown, kMaxHeight = 128;
  constexpr int kMaxWidth = ((kThreads - (kReach - 1)) * 2 / C::kDown - kLag) / kStep * kStep;
  const auto cut = [](int64_t total, int limit) {
    return total <= limit ? static_cast<int>(total) : round_up(even_part(total, limit), int{kStep});
  };
  const Dims& size = params.y.size;
  job.width = cut(size.w, kMaxWidth);
  job.group = Divider(round_up((job.width + kLag) * C::kDown / 2 + kReach - 1, kBlock / 2));
  // Shorter ones lose more, and pay only while multiprocessors would stand idle.
  const int64_t enough = int64_t{2} * params.processors * (kThreads / job.group.divisor);
  for (int limit = kMaxHeight;; limit /= 2) {
    job.height = cut(size.h, limit);
    job.grid = TileGrid(ceil_div(size.w, job.width), ceil_div(size.h, job.height), size.c, size.n);
    if (job.grid.blocks >= enough || limit == kBlock) break;
  }
  job.chunks = ceil_div(job.height + kLag, kStep);
  if (job.grid.blocks > INT32_MAX - kThreads) return kTooLarge;
  return launch(cores_kernel<C>, ceil_div(job.grid.blocks, kThreads / job.group.divisor), kThreads, sizeof(Shared<C>),
                stream, job);
}

}  // namespace cores

Status run_on_cores(const FilteredLreluParams& params, Stream stream) {
  if (params.dtype == DType::kFloat64) return "no fused kernel for float64";
  return with_config(params, [&](auto config) { return cores::run<decltype(config)>(params, stream); });
}

}  // namespace fusedops
