// filtered_lrelu in float32 arithmetic on ordinary cores, for [N, C, H, W] images of any strides. It takes every fused
// call that the tensor-core kernel does not.
//   V = clip(leak(gain * upsample(x + bias))),  y = downsample(V)      (filtered_lrelu.h has the details)
//
// A strip is a rectangle of one plane's outputs, and a chunk is 16 rows of V. A group of threads moves down a strip a
// chunk at a time, and each thread keeps to two columns of V. The passes along y therefore run in that thread's
// registers; only the passes along x go through shared memory. Several narrow strips share a thread block.
#pragma once

#include <float.h>

#include "common/dynamic.cuh"
#include "filtered_lrelu/core_passes.cuh"
#include "filtered_lrelu/core_plan.cuh"
#include "filtered_lrelu/grid.cuh"
#include "filtered_lrelu/routes.h"

namespace fusedops {
inline namespace cores {

// Two blocks of this size take all of a multiprocessor's registers: 128 for each of 256 threads, or 168 for each of 192
// in the kernels that would spill at 128.
template <class C>
constexpr int kMaxThreads = C::kUpTaps > 6 * C::kUp || C::kUp == 1 ? 192 : 256;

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
  PieceGrid grid;  // Of strips.
};

// The chunk's first element is (row, column) of V. States are saved only if `owned`.
__device__ __forceinline__ void activate(const LeakyClip<float>& activation, Chunk& v, float gain, uint16_t* cells,
                                         int row, int column, bool owned) {
  const float negative_gain = gain * activation.slope;
  // Multiply by gain * slope at once. Applying the gain first could overflow, and inf times a slope of zero is NaN.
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
__global__ void __launch_bounds__(kMaxThreads<C>, 2) cores_kernel(const Job job) {
  using S = Shared<C>;
  constexpr int kReach = S::kReach, kLag = S::kLag, kLoads = S::kInputs * S::kReads;
  int slot = threadIdx.x;
  const int lane = job.group.peel(slot), slots = job.group.quotient(blockDim.x);
  // Spare threads keep step with the others, on strip 0, and write nothing.
  const int strip = blockIdx.x * slots + slot;
  const bool real = slot < slots && strip < job.grid.blocks;
  const TileGrid::Position at = job.grid.locate(real ? strip : 0);
  const int top = at.y * job.height, left = at.x * job.width, base = real ? slot * job.group.divisor : 0;

  // The last lanes of a group only fetch input, and repeat the last column of V that an output needs.
  const int position = 2 * lesser(lane, ceil_div((job.width + kLag) * C::kDown, 2) - 1) - job.pad_x;
  const int first_x = -floor_div(job.pad_x, int{C::kUp}), first_y = -floor_div(job.pad_y, int{C::kUp});
  const int own_x = -floor_div(-position, int{C::kUp});
  Thread<C> thread = {*reinterpret_cast<S*>(shared_memory()), base + own_x - first_x, own_x * C::kUp - position};
  // Inputs are halved, which keeps x + bias finite.
  const float gain = 2 * job.up.gain * set_weights(job.up, job.down, thread, first_y * C::kUp + job.pad_y);

  // Chunks before chunk 0 make no output. They fill the window of input rows, so that it starts at first_y for chunk 0.
  constexpr int kFilling = ceil_div(kReach - 1, S::kInputs);
  int row = first_y + top * C::kDown / C::kUp + kReach - 1 - kFilling * S::kInputs;
  const int column = first_x + left * C::kDown / C::kUp + lane * S::kReads;
  const auto is_inside = [&](int load) {
    const unsigned height = unsigned(column + load % S::kReads) < unsigned(job.x.width) ? job.x.height : 0;
    return unsigned(row + load / S::kReads) < height;
  };
  const char* from =
      job.x.data + (at.n * job.x.stride.n + at.c * job.x.stride.c + row * job.x.stride.h + column * job.x.stride.w);
  uint32_t ahead[kLoads];  // The next inputs, kept as raw bits: converting them would wait for the loads.
  const auto fetch = [&] {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const bool inside = is_inside(i), wide = job.dtype == DType::kFloat32;
      const char* const pixel = from + i % S::kReads * job.x.stride.w;
      ahead[i] = 0;
      if (inside && wide) ahead[i] = __ldg(reinterpret_cast<const uint32_t*>(pixel));
      if (inside && !wide) ahead[i] = __ldg(reinterpret_cast<const uint16_t*>(pixel));
      if ((i + 1) % S::kReads == 0) from += job.x.stride.h;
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
  const int owned_rows = real && v_column < owned_x ? owned_y : 0;
  const int columns = real ? lesser(job.width, job.y.width - left) : 0;
  const unsigned rows = lesser(job.height, job.y.height - top);
  char* const corner = job.y.data + (at.n * job.y.stride.n + at.c * job.y.stride.c + top * job.y.stride.h +
                                     (left + lane) * job.y.stride.w);

#pragma unroll 1
  for (int chunk = -kFilling; chunk < job.chunks; ++chunk) {
    float inputs[kLoads];
    with_storage<float>(job.dtype, [&](auto element) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) {
        float pixel[2];
        Codec<decltype(element)>::unpack(ahead + i, pixel);
        // fmin and fmax of two NaNs is NaN, so a NaN limit changes nothing.
        const float limited = fminf(fmaxf(0.5f * pixel[0] + bias, -job.input_limit), job.input_limit);
        inputs[i] = is_inside(i) ? limited : 0.f;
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
      activate(job.activation, v, gain, cells, v_row, v_column, v_row < owned_rows);
      thread.share_chunk(v);
    }
    __syncthreads();

    if (chunk < 0) continue;
#pragma unroll
    for (int part = 0; part < S::kWrites; ++part) {
      const int beyond = part * job.group.divisor;
      if (lane + beyond >= columns) break;
      float out[S::kOutputs];
      thread.finish(2 * base + (lane + beyond) * C::kDown, out);
      with_storage<float>(job.dtype, [&](auto element) {
        using T = decltype(element);
        const int first = chunk * S::kOutputs - kLag;
        char* to = corner + (first * job.y.stride.h + beyond * job.y.stride.w);
#pragma unroll
        for (int i = 0; i < S::kOutputs; ++i, to += job.y.stride.h) {
          if (unsigned(first + i) < rows) *reinterpret_cast<T*>(to) = narrow<T>(out[i]);
        }
      });
    }
  }
}

template <class C>
Status run(const FilteredLreluParams& params, Stream stream) {
  static_assert(Shared<C>::bytes(kMaxThreads<C>) <= kSharedLimit);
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

  const Dims& size = params.y.size;
  const StripPlan plan({C::kDown, Shared<C>::kReach, Shared<C>::kLag, kMaxThreads<C>}, size, params.processors);
  job.width = plan.width, job.height = plan.height, job.chunks = plan.chunks, job.group = Divider(plan.group);
  job.grid = PieceGrid(ceil_div(size.w, plan.width), ceil_div(size.h, plan.height), params.y);
  if (job.grid.blocks > INT32_MAX - kMaxThreads<C>) return kTooLarge;
  return launch(cores_kernel<C>, ceil_div(job.grid.blocks, plan.slots), plan.threads, Shared<C>::bytes(plan.threads),
                stream, job);
}

}  // namespace cores

template <int kTaps>
Status run_on_cores(const FilteredLreluParams& params, Stream stream) {
  if (params.dtype == DType::kFloat64) return "no fused kernel for float64";
  return with_config<kTaps>(params, [&](auto config) { return cores::run<decltype(config)>(params, stream); });
}

}  // namespace fusedops
