// The sums over one output channel's row of weights, which the forward and backward kernels both need.
#pragma once

#include "common/reduce.cuh"
#include "modulate/modulate.h"

namespace fusedops {

constexpr int kModulateThreads = 256;

// Fills squares[i] with the sum over the taps of row[i, tap]^2, and returns the row's norm, or 1 for a row of zeros.
// `row` is null for an output channel that is padding. The whole block must call it.
__device__ __forceinline__ float measure_row(const ModulateParams& p, const float* row, float* squares) {
  const int taps = p.size * p.size;
  float total[1] = {};
  for (int i = threadIdx.x; i < p.inputs; i += kModulateThreads) {
    float sum = 0;
#pragma unroll 9
    for (int tap = 0; row && tap < taps; ++tap) sum += row[i * taps + tap] * row[i * taps + tap];
    total[0] += squares[i] = sum;
  }
  reduce(total, kModulateThreads);  // Its barriers also publish `squares`.
  return total[0] > 0 ? sqrtf(total[0]) : 1.f;
}

// One row of weights under one image's styles.
struct Styled {
  float power;  // 1 / d^2, if the convolution demodulates.
  float scale;  // d times all the gains.
  float reach;  // The styles' largest magnitude, or 1 if all are zero.
};

// The whole warp must call it.
__device__ __forceinline__ Styled measure_image(const ModulateParams& p, const float* styles, const float* squares) {
  float sum[1] = {}, largest[1] = {};
#pragma unroll 4
  for (int i = threadIdx.x % kWarp; i < p.inputs; i += kWarp)
    sum[0] += styles[i] * styles[i] * squares[i], largest[0] = fmaxf(largest[0], fabsf(styles[i]));
  reduce_warp(sum);
  reduce_warp(largest, Largest{});
  const float gain = p.gain * p.weight_gain * (p.input_gain ? *p.input_gain : 1.f);
  const float power = sum[0] * p.weight_gain * p.weight_gain + p.eps;
  return {power, p.demodulate ? gain / sqrtf(power) : gain, largest[0] > 0 ? largest[0] : 1.f};
}

}  // namespace fusedops
