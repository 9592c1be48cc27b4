// The gradient of a shared modulation. modulate.h has the formula and the layouts. With
//   squares[o, i] = the sum over the taps of weight^2,  pull[n, o] = -d_scales * scales * (d * weight_gain)^2:
//   d_weight[o, i, tap] = d_weights / |weight[o]| + weight * the sum over n of pull[n, o] * styles[n, i]^2
//   d_styles[n, i] = d_unit_styles / max |styles[n]| + styles * the sum over o of pull[n, o] * squares[o, i]
// The two normalisations cancel in the convolution's result, so they count as constants.
#include "common/dynamic.cuh"
#include "modulate/rows.cuh"

namespace fusedops {
inline namespace modulation_backward {

constexpr int kWarps = kModulateThreads / kWarp;

// A block takes one output channel, and leaves its `squares` and `pull` for the next kernel.
__global__ void __launch_bounds__(kModulateThreads) weights_kernel(const ModulateBackwardParams b) {
  const ModulateParams& p = b.forward;
  const int o = blockIdx.x, taps = p.size * p.size;
  const float* const row = p.weight + int64_t{o} * p.inputs * taps;
  float* const squares = b.squares + int64_t{o} * p.inputs;
  const float norm = measure_row(p, row, squares);
#pragma unroll 1
  for (int64_t n = threadIdx.x / kWarp; n < p.batch; n += kWarps) {
    const Styled image = measure_image(p, p.styles + n * p.inputs, squares);
    const float d_scale = p.demodulate && p.scales ? p.scales[n * p.padded_outputs + o] : 0.f;
    const float change = p.weight_gain * p.weight_gain / image.power;
    if (threadIdx.x % kWarp == 0)
      b.pull[n * p.outputs + o] = d_scale == 0 ? 0.f : -d_scale * image.scale * image.reach * norm * change;
  }
  if (!b.d_weight) return;
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x; i < p.inputs; i += kModulateThreads) {
    float factor = 0;
    for (int64_t n = 0; n < p.batch; ++n)
      factor += b.pull[n * p.outputs + o] * p.styles[n * p.inputs + i] * p.styles[n * p.inputs + i];
#pragma unroll 3
    for (int tap = 0; tap < taps; ++tap) {
      const int64_t from = (int64_t{o} * taps + tap) * p.padded_inputs + i;
      const float direct = p.weights ? load_any<float>(p.weights, p.dtype, from) / norm : 0.f;
      b.d_weight[(int64_t{o} * p.inputs + i) * taps + tap] = direct + row[i * taps + tap] * factor;
    }
  }
}

// A block takes 32 inputs of one image, and its warps share out the outputs.
__global__ void __launch_bounds__(kModulateThreads) styles_kernel(const ModulateBackwardParams b) {
  const ModulateParams& p = b.forward;
  const int runs = ceil_div(p.inputs, kWarp), lane = threadIdx.x % kWarp, i = blockIdx.x % runs * kWarp + lane;
  const int64_t n = blockIdx.x / runs;
  float* const sums = reinterpret_cast<float*>(shared_memory());
  float sum = 0;
#pragma unroll 8
  for (int o = threadIdx.x / kWarp; i < p.inputs && o < p.outputs; o += kWarps)
    sum += b.pull[n * p.outputs + o] * b.squares[int64_t{o} * p.inputs + i];
  sums[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= kWarp) return;
  const float reach = measure_image(p, p.styles + n * p.inputs, b.squares).reach;
  if (i >= p.inputs) return;
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) sum += sums[warp * kWarp + lane];
  const float direct = p.unit_styles ? p.unit_styles[n * p.padded_inputs + i] / reach : 0.f;
  b.d_styles[n * p.inputs + i] = direct + p.styles[n * p.inputs + i] * sum;
}

}  // namespace modulation_backward

Status modulate_backward(const ModulateBackwardParams& params, Stream stream) {
  const ModulateParams& p = params.forward;
  const Status status = launch(weights_kernel, p.outputs, kModulateThreads, kReduceBytes<float, 1>, stream, params);
  if (status) return status;
  return launch(styles_kernel, int64_t{p.batch} * ceil_div(p.inputs, kWarp), kModulateThreads,
                kModulateThreads * sizeof(float), stream, params);
}

}  // namespace fusedops
