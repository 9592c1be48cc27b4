// The filtering passes of the kernel in cores.cuh, for one thread and one chunk of 16 rows of V.
#pragma once

#include "common/fir.cuh"
#include "filtered_lrelu/signs.cuh"

namespace fusedops {
inline namespace cores {

template <class C>
struct Shared {
  // The inputs that reach one element of V, plus one whose weight may be zero. With the extra input, every phase of the
  // upsampling runs the same code with different weights.
  static constexpr int kReach = C::kUp > 1 ? C::kUpTaps / C::kUp + 1 : 1;
  // An output is complete this many rows after the chunk that it starts in.
  static constexpr int kLag = C::kDownTaps / C::kDown - 1;
  static constexpr int kInputs = kBlock / C::kUp, kOutputs = kBlock / C::kDown, kWindow = kInputs + kReach - 1;
  // The columns that a thread reads, and those that it writes.
  static constexpr int kReads = C::kUp > 1 ? 1 : 2, kWrites = C::kDown > 1 ? 1 : 2;
  static constexpr int kWeights = round_up(kReach, 4);

  // Separable: [phase of the row][input row]. Full: [input column][column of the pair][parity of the row][input row].
  alignas(16) float up[C::kFullUp ? kReach * 4 : C::kUp][kWeights];
  alignas(16) float down[C::kFullDown ? C::kDownTaps : 1][C::kDownTaps];  // A full filter is stored by columns.
  float taps[C::kUpTaps];

  // In shared memory after this struct, each thread has one Pairs and one Inputs. Their lengths are odd, so that
  // neighbouring threads use different banks.
  using Pairs = Words<2>[(C::kFullDown ? kBlock : kOutputs) | 1];  // V, or V downsampled along y.
  using Inputs = float[(C::kFullUp ? kWindow : C::kUp > 1 ? kInputs : 1) | 1];
  static constexpr size_t bytes(int threads) { return sizeof(Shared) + threads * (sizeof(Pairs) + sizeof(Inputs)); }

  __device__ __forceinline__ Pairs* pairs() { return reinterpret_cast<Pairs*>(this + 1); }
  __device__ __forceinline__ Inputs* inputs() { return reinterpret_cast<Inputs*>(pairs() + blockDim.x); }
};

using Chunk = float[kBlock][2];

template <class C>
struct Thread {
  using S = Shared<C>;
  static constexpr int kReach = S::kReach, kLag = S::kLag;
  S& shared;
  int source;                              // The first of this thread's columns of inputs.
  int shift_x;                             // Input k of those meets its first column of V at tap k * up + shift_x.
  float along_x[2][kReach] = {};           // This thread's weights for those inputs.
  float window[S::kWindow][2] = {};        // Input rows upsampled along x; for a full filter, its own input column.
  float sums[kLag + S::kOutputs][2] = {};  // Partial sums of outputs. A full filter uses only the first of each pair.

  __device__ __forceinline__ void slide_window() {
#pragma unroll
    for (int i = 0; i < 2 * (kReach - 1); ++i) window[i / 2][i % 2] = window[S::kInputs + i / 2][i % 2];
  }

  __device__ __forceinline__ void share_input(const float (&rows)[S::kInputs * S::kReads]) {
    if constexpr (C::kUp == 1) {
#pragma unroll
      for (int i = 0; i < 2 * kBlock; ++i) window[i / 2][i % 2] = rows[i];
    } else if constexpr (C::kFullUp) {
      slide_window();
#pragma unroll
      for (int i = 0; i < S::kInputs; ++i) window[kReach - 1 + i][0] = rows[i];
#pragma unroll
      for (int i = 0; i < S::kWindow; ++i) shared.inputs()[threadIdx.x][i] = window[i][0];
    } else {
#pragma unroll
      for (int i = 0; i < S::kInputs; ++i) shared.inputs()[threadIdx.x][i] = rows[i];
    }
  }

  __device__ __forceinline__ void upsample_x() {
    if constexpr (C::kUp > 1 && !C::kFullUp) {
      slide_window();
#pragma unroll
      for (int i = 0; i < S::kInputs; ++i) {
        float (&out)[2] = window[kReach - 1 + i];
        out[0] = out[1] = 0;
#pragma unroll
        for (int k = 0; k < kReach; ++k) {
          const float value = shared.inputs()[source + k][i];
          if (k < kReach - 1) out[0] += along_x[0][k] * value;
          out[1] += along_x[1][k] * value;
        }
      }
    }
  }

  // Adds to one column of the chunk, from rows whose phases have the weights weights[0], weights[1], ...
  // In phase 0 the last input always lies past the filter's end.
  template <class Rows>
  __device__ __forceinline__ static void add_column(Chunk& v, int column, const float (*weights)[S::kWeights],
                                                    Rows rows) {
#pragma unroll
    for (int phase = 0; phase < C::kUp; ++phase) {
      float taps[S::kWeights];
      read_weights(weights[phase], taps);
#pragma unroll
      for (int i = 0; i < S::kInputs; ++i) {
#pragma unroll
        for (int k = 0; k < kReach - (phase == 0); ++k) v[i * C::kUp + phase][column] += taps[k] * rows(i + k);
      }
    }
  }

  __device__ __forceinline__ void upsample_y(Chunk& v) const {
    if constexpr (C::kUp == 1) {
#pragma unroll
      for (int i = 0; i < 2 * kBlock; ++i) v[i / 2][i % 2] = along_x[0][0] * window[i / 2][i % 2];
    } else if constexpr (C::kFullUp) {
#pragma unroll 1
      for (int k = 0; k < kReach; ++k) {
        float rows[S::kWindow];
#pragma unroll
        for (int i = 0; i < S::kWindow; ++i) rows[i] = shared.inputs()[source + k][i];
#pragma unroll
        for (int e = 0; e < 2; ++e) {
          if (unsigned(2 * k + shift_x - e) >= C::kUpTaps) continue;
          add_column(v, e, shared.up + 4 * k + 2 * e, [&](int i) { return rows[i]; });
        }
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
    if constexpr (C::kFullDown || C::kDown == 1) {
#pragma unroll
      for (int i = 0; i < kBlock; ++i) shared.pairs()[threadIdx.x][i] = pack<float, 2>(v[i]);
    } else {
      float taps[C::kDownTaps];
      read_weights(shared.down[0], taps);
#pragma unroll
      for (int i = 0; i < 2 * kBlock; ++i) spread(i / 2, i % 2, v[i / 2][i % 2], taps);
#pragma unroll
      for (int i = 0; i < S::kOutputs; ++i) shared.pairs()[threadIdx.x][i] = pack<float, 2>(sums[i]);
      retire_outputs();
    }
  }

  // The outputs that this chunk completes, in the column whose V starts at element `start` of a shared row.
  __device__ __forceinline__ void finish(unsigned start, float (&out)[S::kOutputs]) {
    [[maybe_unused]] float taps[C::kDownTaps], pair[2];
    const int first = start / 2;
    if constexpr (C::kDown == 1) {
#pragma unroll
      for (int i = 0; i < kBlock; ++i)
        out[i] = shared.down[0][0] * __uint_as_float(shared.pairs()[first][i].word[start % 2]);
    } else if constexpr (C::kFullDown) {
#pragma unroll 1
      for (int k = 0; k < C::kDownTaps / 2; ++k) {
        float next_taps[C::kDownTaps];
        read_weights(shared.down[2 * k], taps);
        read_weights(shared.down[2 * k + 1], next_taps);
#pragma unroll
        for (int i = 0; i < kBlock; ++i) {
          unpack<float>(Words<2>(shared.pairs()[first + k][i]), pair);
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
          unpack<float>(Words<2>(shared.pairs()[first + k][i]), pair);
          out[i] += pair[0] * taps[2 * k];
          out[i] += pair[1] * taps[2 * k + 1];
        }
      }
    }
  }
};

// Fills in the weights, and returns what the upsampled values must be multiplied by to undo their scaling.
// `shift_y` is for rows what Thread::shift_x is for columns.
template <class C>
__device__ __forceinline__ float set_weights(const Taps<float>& up, const Taps<float>& down, Thread<C>& thread,
                                             int shift_y) {
  using S = Shared<C>;
  S& shared = thread.shared;
  constexpr int kRow = S::kWeights;
  static_assert(C::kUpTaps <= kWarp, "a block may be a single warp");
#pragma unroll 1
  for (int i = threadIdx.x; i < (C::kFullDown ? C::kDownTaps : 1) * C::kDownTaps; i += blockDim.x) {
    const int row = i % C::kDownTaps, column = i / C::kDownTaps;
    shared.down[column][row] = C::kFullDown || C::kDown == 1 ? down.at(row, column) : down.factor(row);
  }
  if constexpr (C::kUp == 1) {
    const float tap = up.at(0, 0);
    thread.along_x[0][0] = (tap > 0) - (tap < 0);
    return fabsf(tap);
  } else if constexpr (C::kFullUp) {
#pragma unroll 1
    for (int i = threadIdx.x; i < S::kReach * 4 * kRow; i += blockDim.x) {
      const int line = i / kRow, row = i % kRow * 2 + shift_y - line % 2;
      const int column = line / 4 * 2 + thread.shift_x - line / 2 % 2;
      shared.up[line][i % kRow] = row < 0 || column < 0 ? 0.f : up.at(row, column);
    }
    return 1.f;
  } else {
    if (threadIdx.x < C::kUpTaps) shared.taps[threadIdx.x] = up.factor(threadIdx.x);
    __syncthreads();
    const float scale = safe_scale<C::kUp, C::kUpTaps>(shared.taps);
    const auto weight = [&](int tap) { return unsigned(tap) < C::kUpTaps ? scale * shared.taps[tap] : 0.f; };
#pragma unroll 1
    for (int i = threadIdx.x; i < C::kUp * kRow; i += blockDim.x)
      shared.up[i / kRow][i % kRow] = weight(i % kRow * C::kUp + shift_y - i / kRow);
#pragma unroll
    for (int i = 0; i < 2 * S::kReach; ++i)
      thread.along_x[i % 2][i / 2] = weight(i / 2 * C::kUp + thread.shift_x - i % 2);
    return 1.f / (scale * scale);
  }
}

}  // namespace cores
}  // namespace fusedops
