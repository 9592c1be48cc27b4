// Rows are dealt out to a fixed number of slots. Each slot sums dw and db over its rows into the workspace, as
// [slot][dw, db][width], and a last kernel adds the slots up in a fixed order.
#include "layer_norm/rows.cuh"

namespace fusedops {
inline namespace layer_norm_gradient {

using Params = LayerNormBackwardParams;

// About two million partial sums of each kind: enough threads for the largest GPU, and small beside its cache.
// A multiple of four, which is the most groups that a block has.
inline int slot_count(const NormShape& shape) {
  return static_cast<int>(
      round_up(lesser(shape.rows, greater<int64_t>(1, lesser<int64_t>((1 << 21) / shape.width, 4096))), 4));
}

struct Job {
  Params params;
  Divider group;
  int slots;
};

template <class R>
__device__ __forceinline__ R normalised(const Params& p, R z, R w, R b, R mean, R invvar) {
  if (!p.z_is_output) return (z - mean) * invvar;
  const R floor = static_cast<R>(p.eps);
  return (z - b) / (w < 0 ? fmin(w, -floor) : fmax(w, floor));
}

template <class T, int kPacks>
__global__ void __launch_bounds__(kMaxGroup) packed_kernel(const Job job) {
  constexpr int kCount = kPerPack<T>;
  const Params& p = job.params;
  int slot = threadIdx.x;
  const int group = job.group.divisor, lane = job.group.peel(slot), width = static_cast<int>(p.shape.width);
  slot += blockIdx.x * job.group.quotient(blockDim.x);
  float dw[kPacks][kCount] = {}, db[kPacks][kCount] = {};

#pragma unroll 1
  for (int64_t row = slot; row - slot < p.shape.rows; row += job.slots) {
    const int packs = row < p.shape.rows ? width / kCount : 0;
    Pack z[kPacks] = {}, dy[kPacks] = {};
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (lane + i * group >= packs) break;
      z[i] = load_read_only(static_cast<const Pack*>(p.z.data) + row * packs + lane + i * group);
      dy[i] = load_read_only(static_cast<const Pack*>(p.dy.data) + row * packs + lane + i * group);
    }
    const float mean = packs && p.mean ? static_cast<const float*>(p.mean)[row] : 0.f;
    const float invvar = packs ? static_cast<const float*>(p.invvar)[row] : 0.f;
    // Unpacking twice takes fewer registers than keeping the values across the reduction.
    const auto for_pack = [&](int i, auto visit) {
      float zs[kCount], gs[kCount], w[kCount], b[kCount] = {};
      unpack<T>(z[i], zs);
      unpack<T>(dy[i], gs);
      load_parameters<T>(p.weight, lane + i * group, 1, w);
      if (p.z_is_output) load_parameters<T>(p.bias, lane + i * group, 0, b);
#pragma unroll
      for (int e = 0; e < kCount; ++e) visit(e, gs[e], gs[e] * w[e], normalised(p, zs[e], w[e], b[e], mean, invvar));
    };
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (lane + i * group >= packs) break;
      for_pack(i, [&](int e, float g, float a, float h) {
        sums[0] += a, sums[1] += a * h, dw[i][e] += g * h, db[i][e] += g;
      });
    }
    reduce(sums, group);
    const float shift = p.rms ? 0.f : sums[0] / width, tilt = sums[1] / width;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (lane + i * group >= packs) break;
      float dx[kCount];
      for_pack(i, [&](int e, float, float a, float h) { dx[e] = invvar * (a - shift - h * tilt); });
      static_cast<Pack*>(p.dx.data)[row * packs + lane + i * group] = pack<T>(dx);
    }
  }

  if (!p.workspace) return;
  Pack* const partials = static_cast<Pack*>(p.workspace) + int64_t{slot} * width / 2;
#pragma unroll
  for (int i = 0; i < kPacks * kCount / 4; ++i) {
    const int held = i * 4 / kCount, part = i * 4 % kCount, column = (lane + held * group) * kCount + part;
    if (column >= width) break;
    partials[column / 4] = pack<float>(dw[held] + part);
    partials[(width + column) / 4] = pack<float>(db[held] + part);
  }
}

// Calls visit(dy, a, h) for one element.
template <class R, class Visit>
__device__ __forceinline__ void for_element(const Params& p, int64_t row, int64_t column, Visit visit) {
  const int64_t at = row * p.shape.width + column;
  const R g = load_any<R>(p.dy.data, p.dy.dtype, at), w = element_or<R>(p.weight, column, 1);
  const R mean = p.mean ? static_cast<const R*>(p.mean)[row] : R(0), invvar = static_cast<const R*>(p.invvar)[row];
  visit(g, g * w,
        normalised(p, load_any<R>(p.z.data, p.z.dtype, at), w, element_or<R>(p.bias, column, 0), mean, invvar));
}

template <class R>
__global__ void __launch_bounds__(kAnyThreads) any_input_kernel(const Job job) {
  const Params& p = job.params;
  const int64_t row = blockIdx.x, width = p.shape.width;
  R sums[2] = {};
  for (int64_t i = threadIdx.x; i < width; i += blockDim.x) {
    for_element<R>(p, row, i, [&](R, R a, R h) { sums[0] += a, sums[1] += a * h; });
  }
  reduce(sums, blockDim.x);
  const R shift = p.rms ? R(0) : sums[0] / width, tilt = sums[1] / width, invvar = static_cast<const R*>(p.invvar)[row];
  for (int64_t i = threadIdx.x; i < width; i += blockDim.x) {
    for_element<R>(p, row, i, [&](R, R a, R h) {
      store_any(p.dx.data, p.dx.dtype, row * width + i, invvar * (a - shift - h * tilt));
    });
  }
}

// A thread per slot and column.
template <class R>
__global__ void __launch_bounds__(kAnyThreads) any_parameters_kernel(const Job job) {
  const Params& p = job.params;
  const int64_t item = int64_t{blockIdx.x} * kAnyThreads + threadIdx.x, width = p.shape.width;
  const int64_t slot = item / width, column = item % width;
  if (slot >= job.slots) return;
  R dw = 0, db = 0;
  for (int64_t row = slot; row < p.shape.rows; row += job.slots) {
    for_element<R>(p, row, column, [&](R g, R, R h) { dw += g * h, db += g; });
  }
  static_cast<R*>(p.workspace)[2 * slot * width + column] = dw;
  static_cast<R*>(p.workspace)[(2 * slot + 1) * width + column] = db;
}

constexpr int kFinishWarps = 32;

// A block takes 32 of the 2 * width sums, and its warps share out the slots.
template <class R>
__global__ void __launch_bounds__(kFinishWarps* kWarp) finish_kernel(const Job job) {
  const Params& p = job.params;
  const int64_t width = p.shape.width, item = int64_t{blockIdx.x} * kWarp + threadIdx.x % kWarp;
  const int warps = blockDim.x / kWarp;
  R* const shared = reinterpret_cast<R*>(shared_memory());
  R sum = 0;
  if (item < 2 * width) {
#pragma unroll 8
    for (int slot = threadIdx.x / kWarp; slot < job.slots; slot += warps)
      sum += static_cast<const R*>(p.workspace)[2 * width * slot + item];
  }
  shared[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= kWarp || item >= 2 * width) return;
  for (int warp = 1; warp < warps; ++warp) sum += shared[warp * kWarp + threadIdx.x];
  if (item < width && p.d_weight.data) store_any(p.d_weight.data, p.d_weight.dtype, item, sum);
  if (item >= width && p.d_bias.data) store_any(p.d_bias.data, p.d_bias.dtype, item - width, sum);
}

template <class R>
Status run(const Params& params, Stream stream) {
  const NormShape& shape = params.shape;
  Job job = {params, Divider(1), slot_count(shape)};
  Status status = nullptr;
  const auto packed = [&](auto element, auto packs) {
    using T = decltype(element);
    const Groups groups(shape.width / kPerPack<T>, packs);
    job.group = Divider(groups.threads);
    status = launch(packed_kernel<T, decltype(packs)::value>, job.slots / groups.per_block,
                    groups.threads * groups.per_block, kReduceBytes<float, 2>, stream, job);
  };
  if (shape.is_float64 ||
      !try_packed(shape.width, {params.z, params.dy, params.dx}, {params.weight, params.bias}, packed)) {
    const int threads = static_cast<int>(lesser<int64_t>(round_up(ceil_div(shape.width, 4), kWarp), kAnyThreads));
    status = launch(any_input_kernel<R>, shape.rows, threads, kReduceBytes<R, 2>, stream, job);
    if (!status && params.workspace) {
      status =
          launch(any_parameters_kernel<R>, ceil_div(job.slots * shape.width, kAnyThreads), kAnyThreads, 0, stream, job);
    }
  }
  if (status || !params.workspace) return status;
  const int threads = lesser(job.slots / 4, int{kFinishWarps}) * kWarp;
  return launch(finish_kernel<R>, ceil_div(2 * shape.width, kWarp), threads, threads * sizeof(R), stream, job);
}

}  // namespace layer_norm_gradient

int64_t layer_norm_workspace_bytes(const NormShape& shape) {
  return 2 * slot_count(shape) * shape.width * (shape.is_float64 ? 8 : 4);
}

Status layer_norm_backward(const LayerNormBackwardParams& params, Stream stream) {
  return params.shape.is_float64 ? run<double>(params, stream) : run<float>(params, stream);
}

}  // namespace fusedops
