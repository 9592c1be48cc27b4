// Weights, demodulation and styles for one modulated convolution. modulate.h has the formula and the layouts.
//
// A block takes one output channel. Its threads share out the input channels, and then its warps share out the images.
#include "modulate/modulate.h"

#include "common/dynamic.cuh"
#include "modulate/rows.cuh"

namespace fusedops {
inline namespace modulation {

constexpr int kThreads = kModulateThreads;

// Stores factor * row[i, tap] for this thread's inputs. `row` is null for an output channel that is padding.
template <class T>
__device__ __forceinline__ void store_shared(const ModulateParams& p, const float* row, float factor) {
  const int o = blockIdx.x, taps = p.size * p.size;
  T* const weights = static_cast<T*>(p.weights);
#pragma unroll 1
  for (int i = threadIdx.x; i < p.padded_inputs; i += kThreads) {
    const auto tap_of = [&](int tap) { return narrow<T>(row && i < p.inputs ? row[i * taps + tap] * factor : 0.f); };
    if (p.arrangement == Arrangement::kShared) {
#pragma unroll 3
      for (int tap = 0; tap < taps; ++tap) weights[(int64_t{o} * taps + tap) * p.padded_inputs + i] = tap_of(tap);
      continue;
    }
    if (p.arrangement == Arrangement::kPairs) {
#pragma unroll 4
      for (int entry = 0; entry < 24; ++entry) {
        const int pixel = entry / 12, across = entry % 4 - pixel;
        weights[((int64_t{pixel} * p.padded_outputs + o) * 12 + entry % 12) * p.padded_inputs + i] =
            unsigned(across) < 3 ? tap_of(entry % 12 / 4 * 3 + across) : narrow<T>(0.f);
      }
      continue;
    }
    // Output 2 * y + parity is input y - 1 times tap parity + 2, if there is one, plus input y times tap `parity`.
#pragma unroll
    for (int entry = 0; entry < 16; ++entry) {
      const int parities = entry / 4, step = entry % 4;
      const int down = parities / 2 + 2 - step / 2 * 2, across = parities % 2 + 2 - step % 2 * 2;
      weights[((int64_t{parities} * p.padded_outputs + o) * 4 + step) * p.padded_inputs + i] =
          down < 3 && across < 3 ? tap_of(down * 3 + across) : narrow<T>(0.f);
    }
  }
}

__global__ void __launch_bounds__(kThreads) modulate_kernel(const ModulateParams p) {
  const int o = blockIdx.x, taps = p.size * p.size, lane = threadIdx.x % kWarp;
  const float* const row = o < p.outputs ? p.weight + int64_t{o} * p.inputs * taps : nullptr;
  float* const squares = reinterpret_cast<float*>(shared_memory() + kReduceBytes<float, 1>);
  const float norm = measure_row(p, row, squares);
  if (p.arrangement != Arrangement::kPerImage)
    with_storage<float>(p.dtype, [&](auto element) { store_shared<decltype(element)>(p, row, 1 / norm); });

#pragma unroll 1
  for (int64_t n = threadIdx.x / kWarp; n < p.batch; n += kThreads / kWarp) {
    const float* const styles = p.styles + n * p.inputs;
    const Styled image = measure_image(p, styles, squares);
    if (p.arrangement == Arrangement::kPerImage) {
#pragma unroll 4
      for (int i = lane; i < p.padded_inputs; i += kWarp) {
        store_any(p.weights, p.dtype, (n * p.padded_outputs + o) * p.padded_inputs + i,
                  row && i < p.inputs ? row[i] * styles[i] * image.scale : 0.f);
      }
      continue;
    }
    if (lane == 0) p.scales[n * p.padded_outputs + o] = row ? image.scale * image.reach * norm : 0.f;
    if (n % p.padded_outputs != o) continue;
    for (int i = lane; i < p.padded_inputs; i += kWarp)
      p.unit_styles[n * p.padded_inputs + i] = i < p.inputs ? styles[i] / image.reach : 0.f;
  }
}

}  // namespace modulation

Status modulate(const ModulateParams& params, Stream stream) {
  return launch(modulate_kernel, params.padded_outputs, kThreads,
                kReduceBytes<float, 1> + params.inputs * sizeof(float), stream, params);
}

}  // namespace fusedops
