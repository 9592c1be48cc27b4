// filtered_lrelu in float32 arithmetic on ordinary cores: for float32 data, and for GPUs before sm_80.
//
// A block makes one tile of one plane, and passes it between two buffers in shared memory. In each pass a thread makes
// a run of eight values along the filtered axis, so that it reads each input once, and lanes lie across that axis.
#include "common/fir.cuh"
#include "common/tile.cuh"
#include "filtered_lrelu/routes.h"
#include "filtered_lrelu/signs.cuh"

namespace fusedops {
inline namespace cores {

constexpr int kThreads = 256, kRun = 8;
constexpr int kFullTaps = 12, kWeights = kFullTaps * kFullTaps;  // Room for either filter.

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

template <class Body>
__device__ __forceinline__ void with_storage(DType dtype, Body body) {
  if (dtype == DType::kFloat32) return body(float{});
  return dtype == DType::kFloat16 ? body(Half{}) : body(BFloat16{});
}

// The sizes of everything that a tile of `width` x `height` outputs passes through.
template <class C>
struct Extents {
  using Up = Axis<C::kUp, 1, C::kUpTaps>;
  using Down = Axis<1, C::kDown, C::kDownTaps>;
  // Pitches are odd where lanes lie across rows, and even where a lane reads two columns at once.
  int v_width, v_height, v_pitch, runs_x, runs_y, in_width, in_height, in_pitch, wide_pitch, first_floats, floats;

  __host__ __device__ Extents(int width, int height, int phase_x, int phase_y)
      : v_width(Down::inputs(width)),
        v_height(Down::inputs(height)),
        v_pitch(v_width),
        runs_x(ceil_div(v_width + phase_x, kRun)),
        runs_y(ceil_div(v_height + phase_y, kRun)),
        in_width(Up::inputs(runs_x * kRun)),
        in_height(Up::inputs(runs_y * kRun)),
        in_pitch(in_width | 1),
        wide_pitch(runs_x * kRun + 1) {
    const int input = in_height * in_pitch, v = Down::inputs(greater(height, kRun)) * v_pitch;
    first_floats = round_up(C::kFullUp ? v : greater(v, input), 2);
    floats = 2 * kWeights + first_floats +
             greater(C::kFullUp ? input : in_height * wide_pitch, C::kFullDown ? 0 : height * v_pitch);
  }
};

struct Job {
  DType dtype;
  AnyImage y, x;
  Taps<float> up, down;
  const void* bias;
  bool bias_is_float32;
  LeakyClip<float> activation;
  int phase_x, phase_y, first_x, first_y, tile_width, tile_height;
  TileGrid grid;
};

// Calls body(i, j) for every i < inner and j < outer over the block, with neighbouring lanes at neighbouring i.
template <class Body>
__device__ __forceinline__ void for_items(int inner, int outer, Body body) {
  const float reciprocal = 1.f / inner;  // Exact enough for the few thousand items of a tile.
#pragma unroll 1
  for (int item = threadIdx.x; item < inner * outer; item += kThreads) {
    const int j = static_cast<int>((item + 0.5f) * reciprocal);
    body(item - j * inner, j);
  }
}

// Adds one run, filtered along `stride`.
template <class A>
__device__ __forceinline__ void add_run(float (&out)[1][kRun], const float* from, int stride, const float* weights) {
  float in[A::inputs(kRun)];
#pragma unroll
  for (int i = 0; i < A::inputs(kRun); ++i) in[i] = from[i * stride];
  add_row<A, Untouched>(out, 0, in, weights);
}

// A full filter is stored by columns, since runs are vertical.
template <int kTaps, bool kFull>
__device__ __forceinline__ void stage_filter(float* weights, const Taps<float>& taps) {
  const int i = threadIdx.x;
  if (i < (kFull ? kWeights : kTaps)) weights[i] = kFull ? taps.at(i % kTaps, i / kTaps) : taps.factor(i);
}

// Leaves (x + bias) / 2 in `tile`; the half keeps the sum finite.
template <class C>
__device__ __forceinline__ void load_input(const Job& job, const Extents<C>& size, const TileGrid::Position& at,
                                           int top, int left, float* tile) {
  constexpr int kRows = 6;  // Loads that a thread has in flight.
  with_storage(job.dtype, [&](auto element) {
    using T = decltype(element);
    const char* const plane = job.x.data + (at.n * job.x.stride.n + at.c * job.x.stride.c);
    const float bias = job.bias ? load_parameter<T>(job.bias, job.bias_is_float32, at.c) : 0.f;
    for_items(size.in_width, ceil_div(size.in_height, kRows), [&](int column, int part) {
      const unsigned height = unsigned(left + column) < unsigned(job.x.width) ? job.x.height : 0;
      const int row = part * kRows;
      const char* from = plane + ((top + row) * job.x.stride.h + (left + column) * job.x.stride.w);
      T loaded[kRows] = {};
#pragma unroll
      for (int i = 0; i < kRows; ++i, from += job.x.stride.h) {
        if (unsigned(top + row + i) < height) loaded[i] = *reinterpret_cast<const T*>(from);
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const float value = unsigned(top + row + i) < height ? 0.5f * widen(loaded[i]) + 0.5f * bias : 0.f;
        if (row + i < size.in_height) tile[(row + i) * size.in_pitch + column] = value;
      }
    });
  });
}

// Activates V in place, a cell at a time, and saves the cells that no other tile starts in.
template <class C>
__device__ __forceinline__ void activate_and_save(const Job& job, const Extents<C>& size, const TileGrid::Position& at,
                                                  uint16_t* cells, float* v) {
  const Signs& signs = job.activation.signs;
  const int step_x = job.tile_width * C::kDown / kBlock, step_y = job.tile_height * C::kDown / kBlock;
  const int owned_x = at.x + 1 < job.grid.across.divisor ? step_x : signs.blocks_x - at.x * step_x;
  const int owned_y = at.y + 1 < job.grid.down.divisor ? step_y : signs.blocks_y - at.y * step_y;
  for_items(ceil_div(size.v_width, kBlock) * kWarp, ceil_div(size.v_height, kBlock), [&](int item, int block_y) {
    const int block_x = item / kWarp, cell = item % kWarp;
    unsigned states = 0;
#pragma unroll
    for (int field = 0; field < 8; ++field) {
      const int row = block_y * kBlock + field_row(cell, field), column = block_x * kBlock + field_column(cell, field);
      if (row >= size.v_height || column >= size.v_width) continue;
      unsigned state;
      float& value = v[row * size.v_pitch + column];
      value = job.activation.apply(value, state);
      states |= state << 2 * field;
    }
    if (block_x < owned_x && block_y < owned_y) {
      cells[block_offset(signs, at.y * step_y + block_y, at.x * step_x + block_x) + cell] =
          static_cast<uint16_t>(states);
    }
  });
}

template <class C>
__global__ void __launch_bounds__(kThreads, 4) cores_kernel(const Job job) {
  using Up = typename Extents<C>::Up;
  using Down = typename Extents<C>::Down;
  const TileGrid::Position at = job.grid.locate(blockIdx.x);
  const int left = at.x * job.tile_width, top = at.y * job.tile_height;
  const int width = lesser(job.tile_width, job.y.width - left), height = lesser(job.tile_height, job.y.height - top);
  const Extents<C> size(width, height, job.phase_x, job.phase_y);
  float* const up_weights = reinterpret_cast<float*>(shared_memory());
  float* const down_weights = up_weights + kWeights;
  float* const v = down_weights + kWeights;
  float* const other = v + size.first_floats;
  float* const input = C::kFullUp ? other : v;

  stage_filter<C::kUpTaps, C::kFullUp>(up_weights, job.up);
  stage_filter<C::kDownTaps, C::kFullDown>(down_weights, job.down);
  load_input(job, size, at, job.first_y + top * C::kDown / C::kUp, job.first_x + left * C::kDown / C::kUp, input);
  __syncthreads();

  float weights[C::kUpTaps], gain = 2 * job.up.gain;
  if constexpr (!C::kFullUp) {
    read_weights(up_weights, weights);
    const float scale = safe_scale<C::kUp, C::kUpTaps>(weights);
#pragma unroll
    for (float& weight : weights) weight *= scale;
    gain = gain / scale / scale;
    for_items(size.in_height, size.runs_x, [&](int row, int run) {
      float out[1][kRun] = {};
      add_run<Up>(out, input + row * size.in_pitch + Up::advance(run * kRun), 1, weights);
#pragma unroll
      for (int i = 0; i < kRun; ++i) other[row * size.wide_pitch + run * kRun + i] = out[0][i];
    });
    __syncthreads();
  }

  const SignMode mode = job.activation.signs.mode;
  uint16_t* const cells = plane_cells(job.activation.signs, int64_t{at.n} * job.grid.deep.divisor + at.c);
  for_items(size.v_width, size.runs_y, [&](int column, int run) {
    float out[1][kRun] = {};
    const int position = column + job.phase_x, row = run * kRun - job.phase_y;
    if constexpr (C::kFullUp) {
      const float* from = input + Up::advance(run * kRun) * size.in_pitch + (position + 1) / 2;
#pragma unroll 2
      for (int i = 0; i < kFullTaps / 2; ++i) {
        read_weights(up_weights + (2 * i + position % 2) * kFullTaps, weights);
        add_run<Up>(out, from + i, size.in_pitch, weights);
      }
    } else {
      add_run<Up>(out, other + Up::advance(run * kRun) * size.wide_pitch + position, size.wide_pitch, weights);
    }
    const auto store = [&](auto activate) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const float value = activate(out[0][i] * gain, i);
        if (unsigned(row + i) < unsigned(size.v_height)) v[(row + i) * size.v_pitch + column] = value;
      }
    };
    unsigned unused;
    if (mode == SignMode::kNone) {
      store([&](float value, int) { return job.activation.apply(value, unused); });
    } else if (mode == SignMode::kRead) {
      store([&](float value, int i) {
        return job.activation.replay(value, cells, top * C::kDown + row + i, left * C::kDown + column);
      });
    } else {
      store([](float value, int) { return value; });
    }
  });
  __syncthreads();
  if (mode == SignMode::kWrite) {
    activate_and_save(job, size, at, cells, v);
    __syncthreads();
  }

  char* const corner =
      job.y.data + (at.n * job.y.stride.n + at.c * job.y.stride.c + top * job.y.stride.h + left * job.y.stride.w);
  const auto store = [&](int row, int column, float value) {
    with_storage(job.dtype, [&](auto element) {
      using T = decltype(element);
      *reinterpret_cast<T*>(corner + (row * job.y.stride.h + column * job.y.stride.w)) = narrow<T>(value);
    });
  };
  // The last run steps back to end with the tile, and leaves out the rows that the one before it made.
  const auto start_of = [&](int run) { return lesser(run * kRun, greater(height - kRun, 0)); };
  const auto is_new = [&](int run, int row) { return row >= run * kRun && row < height; };
  if constexpr (C::kFullDown) {
    for_items(width, ceil_div(height, kRun), [&](int column, int run) {
      float out[1][kRun] = {};
      const float* const from = v + 2 * (start_of(run) * size.v_pitch + column);
#pragma unroll 1
      for (int tap = 0; tap < kFullTaps; tap += 2) {
        float two_columns[2 * kFullTaps];
        read_weights(down_weights + tap * kFullTaps, two_columns);
#pragma unroll
        for (int row = 0; row < Down::inputs(kRun); ++row) {
          float pair[2];
          unpack<float>(Words<2>(*reinterpret_cast<const Words<2>*>(from + row * size.v_pitch + tap)), pair);
#pragma unroll
          for (int i = 0; i < kRun; ++i) {
            if (!Down::joins(i, row)) continue;
            out[0][i] += pair[0] * two_columns[Down::tap(i, row)];
            out[0][i] += pair[1] * two_columns[kFullTaps + Down::tap(i, row)];
          }
        }
      }
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (is_new(run, start_of(run) + i)) store(start_of(run) + i, column, out[0][i]);
      }
    });
  } else {
    float taps[C::kDownTaps];
    read_weights(down_weights, taps);
    for_items(size.v_width, ceil_div(height, kRun), [&](int column, int run) {
      float out[1][kRun] = {};
      add_run<Down>(out, v + start_of(run) * C::kDown * size.v_pitch + column, size.v_pitch, taps);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (is_new(run, start_of(run) + i)) other[(start_of(run) + i) * size.v_pitch + column] = out[0][i];
      }
    });
    __syncthreads();
    // Here lanes lie along the filtered axis, so that the stores are adjacent.
    for_items(width, ceil_div(height, 4), [&](int column, int part) {
#pragma unroll
      for (int row = 4 * part; row < 4 * part + 4; ++row) {
        if (row >= height) break;
        const Words<2>* const from = reinterpret_cast<const Words<2>*>(other + row * size.v_pitch + column * C::kDown);
        float sum = 0;
#pragma unroll
        for (int i = 0; i < C::kDownTaps / 2; ++i) {
          float pair[2];
          unpack<float>(Words<2>(from[i]), pair);
          sum += pair[0] * taps[2 * i];
          sum += pair[1] * taps[2 * i + 1];
        }
        store(row, column, sum);
      }
    });
  }
}

// Picks the tile that fits shared memory with the least work spent on halos, and returns its bytes. A plane of
// several tiles is cut at blocks of signs.
template <class C>
int choose_tile(Job& job) {
  constexpr int kStep = kBlock / C::kDown, kMaxSide = 96, kHalo = C::kDownTaps + kRun / 2;
  int64_t least = INT64_MAX;
  int bytes = 0, height = lesser(round_up(job.y.height, kStep), kMaxSide);
  for (int width = kStep; width < lesser(job.y.width, kMaxSide) + kStep; width += kStep) {
    const auto needed = [&] {
      const Extents<C> size(lesser(width, job.y.width), lesser(height, job.y.height), job.phase_x, job.phase_y);
      return size.floats * int{sizeof(float)};
    };
    while (height && needed() > kSharedLimit) height -= kStep;
    if (!height) break;
    const int64_t work = (int64_t{job.y.width} * C::kDown + ceil_div(job.y.width, width) * int64_t{kHalo}) *
                         (int64_t{job.y.height} * C::kDown + ceil_div(job.y.height, height) * int64_t{kHalo});
    if (work < least) least = work, job.tile_width = width, job.tile_height = height, bytes = needed();
  }
  return bytes;
}

}  // namespace cores

Status run_on_cores(const FilteredLreluParams& params, Stream stream) {
  if (params.dtype == DType::kFloat64) return "no fused kernel for float64";
  return with_config(params, [&](auto config) {
    using C = decltype(config);
    using Up = typename Extents<C>::Up;
    const int element_bytes = params.dtype == DType::kFloat32 ? 4 : 2;
    Job job = {params.dtype,
               AnyImage(params.y, element_bytes),
               AnyImage(params.x, element_bytes),
               Taps<float>(params.up_filter, params.flip, params.gain * C::kUp * C::kUp),
               Taps<float>(params.down_filter, params.flip, 1),
               params.bias,
               params.bias_is_float32,
               LeakyClip<float>(params),
               Up::phase(params.pad_x),
               Up::phase(params.pad_y),
               Up::first_input(params.pad_x),
               Up::first_input(params.pad_y)};
    const int bytes = choose_tile<C>(job);
    const Dims& size = params.y.size;
    job.grid = TileGrid(ceil_div(size.w, job.tile_width), ceil_div(size.h, job.tile_height), size.c, size.n);
    return launch(cores_kernel<C>, job.grid.blocks, kThreads, bytes, stream, job);
  });
}

}  // namespace fusedops
