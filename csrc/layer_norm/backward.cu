// The backward kernels of LayerNorm and RMSNorm, over the rows of a contiguous [rows, width] matrix. With h the
// normalised input, a = dy * w, and E the mean over a row:
//   dx = invvar * (a - E[a] - h * E[a * h]) (no E[a] for RMS),  dw = sum of dy * h,  db = sum of dy
//
// A slot is a set of rows whose parts of dw and db are summed together. The slots' sums go to the workspace, as
// [slot][dw, db][width], and a last kernel adds the slots in a fixed order, so the result repeats bit for bit.
#include "layer_norm/rows.cuh"

namespace fusedops {
inline namespace layer_norm_gradient {

using Params = LayerNormBackwardParams;

// The number of slots. It gives about two million partial sums of dw, and as many of db: enough threads for the largest
// GPU, and small beside its cache. It is a multiple of four, the most groups that a block has.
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
constexpr DType kDTypeOf = sizeof(R) == 8 ? DType::kFloat64 : DType::kFloat32;

// The factor that undoes a weight, when h is recovered from the output.
template <class R>
__device__ __forceinline__ R inverse_weight(const Params& p, R w) {
  const R floor = static_cast<R>(p.eps);
  return 1 / (w < 0 ? fmin(w, -floor) : fmax(w, floor));
}

// A thread's part of one row.
template <int kPacks>
struct Held {
  Pack z[kPacks], dy[kPacks];
  float mean, invvar;
};

// The sums of dw and db take so many registers that few threads are resident. To hide latency, each thread prefetches
// its next row where registers allow. The weights then stay in shared memory, because loads from global memory would
// queue behind the prefetch.
template <class P>
constexpr bool kFetchesEarly = P::kPacks * P::kCount <= 16;

template <class P, bool kFromOutput>
__global__ void __launch_bounds__(kMaxGroup) packed_kernel(const Job job) {
  using T = typename P::T;
  constexpr int kPacks = P::kPacks, kCount = P::kCount;
  constexpr bool kEarly = kFetchesEarly<P>;
  const Params& p = job.params;
  int slot = threadIdx.x;
  const int group = job.group.divisor, lane = job.group.peel(slot), width = static_cast<int>(p.shape.width);
  const float share = 1.f / width;
  slot += blockIdx.x * job.group.quotient(blockDim.x);
  const auto place = [&](int i) { return P{lane + i * group, width}; };
  const auto fetch = [&](int64_t row) {
    const bool real = row < p.shape.rows;
    Held<kPacks> held = {};
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (!real || !place(i).exists()) continue;
      held.z[i] = place(i).load(static_cast<const T*>(p.z.data) + row * width);
      held.dy[i] = place(i).load(static_cast<const T*>(p.dy.data) + row * width);
    }
    if (real && p.mean) held.mean = static_cast<const float*>(p.mean)[row];
    if (real) held.invvar = static_cast<const float*>(p.invvar)[row];
    return held;
  };

  Pack* const kept = reinterpret_cast<Pack*>(shared_memory() + kReduceBytes<float, 2>) + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    if (!kEarly || !place(i).exists()) break;
    float w[kCount];
    place(i).load_parameters(p.weight, 1, w);
#pragma unroll
    for (int e = 0; e < kCount; e += 4) kept[(i * kCount + e) / 4 * blockDim.x] = pack<float>(w + e);
  }

  float dw[kPacks][kCount] = {}, db[kPacks][kCount] = {};
  Held<kPacks> next = {};
  if (kEarly) next = fetch(slot);
#pragma unroll 1
  for (int64_t row = slot; row - slot < p.shape.rows; row += job.slots) {
    const bool real = row < p.shape.rows;
    const Held<kPacks> held = kEarly ? next : fetch(row);
    if (kEarly) next = fetch(row + job.slots);
    // Unpacking twice takes fewer registers than keeping the values across the reduction.
    const auto for_pack = [&](int i, auto visit) {
      float z[kCount], g[kCount], w[kCount], b[kCount];
      unpack<T>(held.z[i], z);
      unpack<T>(held.dy[i], g);
#pragma unroll
      for (int e = 0; kEarly && e < kCount; e += 4) unpack<float>(Pack(kept[(i * kCount + e) / 4 * blockDim.x]), w + e);
      if (!kEarly) place(i).load_parameters(p.weight, 1, w);
      if (kFromOutput) place(i).load_parameters(p.bias, 0, b);
#pragma unroll
      for (int e = 0; e < kCount; ++e) {
        const float h = kFromOutput ? (z[e] - b[e]) * inverse_weight(p, w[e]) : (z[e] - held.mean) * held.invvar;
        visit(e, g[e], g[e] * w[e], place(i).has(e) ? h : 0.f);
      }
    };
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (!real || !place(i).exists()) break;
      for_pack(i, [&](int e, float g, float a, float h) {
        sums[0] += a, sums[1] += a * h, dw[i][e] += g * h, db[i][e] += g;
      });
    }
    reduce(sums, group);
    const float shift = p.rms ? 0.f : sums[0] * share, tilt = sums[1] * share;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (!real || !place(i).exists()) break;
      float dx[kCount];
      for_pack(i, [&](int e, float, float a, float h) { dx[e] = held.invvar * (a - shift - h * tilt); });
      place(i).store(static_cast<T*>(p.dx.data) + row * width, dx);
    }
  }

  if (!p.workspace) return;
  float* const partials = static_cast<float*>(p.workspace) + int64_t{slot} * 2 * width;
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    if (!place(i).exists()) break;
    place(i).store(partials, dw[i]);
    place(i).store(partials + width, db[i]);
  }
}

template <class R>
__global__ void __launch_bounds__(kMaxGroup, sizeof(R) == 4 ? 2 : 1) any_input_kernel(const Job job) {
  const Params& p = job.params;
  const int64_t row = blockIdx.x, width = p.shape.width;
  const R mean = p.mean ? static_cast<const R*>(p.mean)[row] : R(0), invvar = static_cast<const R*>(p.invvar)[row];
  R a[kBatch], h[kBatch], sums[2] = {};
  // Past the row's end, a is zero.
  const auto fetch = [&](const Batch& columns) {
    R w[kBatch], b[kBatch];
    columns.shifted(row * width).load(p.dy, R(0), a);
    columns.shifted(row * width).load(p.z, R(0), h);
    columns.load(p.weight, R(1), w);
    if (p.z_is_output) columns.load(p.bias, R(0), b);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      a[i] *= w[i];
      h[i] = i >= columns.count ? R(0)
             : p.z_is_output    ? (h[i] - b[i]) * inverse_weight(p, w[i])
                                : (h[i] - mean) * invvar;
    }
  };
  for_batches(threadIdx.x, blockDim.x, width, [&](const Batch& columns) {
    fetch(columns);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) sums[0] += a[i], sums[1] += a[i] * h[i];
  });
  reduce(sums, blockDim.x);
  const R share = 1 / static_cast<R>(width), shift = p.rms ? R(0) : sums[0] * share, tilt = sums[1] * share;
  for_batches(threadIdx.x, blockDim.x, width, [&](const Batch& columns) {
    if (width > kBatch * blockDim.x) fetch(columns);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) a[i] = invvar * (a[i] - shift - h[i] * tilt);
    columns.shifted(row * width).store(p.dx, a);
  });
}

constexpr int kColumnThreads = 256;

// A thread per slot and column.
template <class R>
__global__ void __launch_bounds__(kColumnThreads) any_parameters_kernel(const Job job) {
  const Params& p = job.params;
  const int64_t item = int64_t{blockIdx.x} * kColumnThreads + threadIdx.x, width = p.shape.width;
  const int64_t slot = item / width, column = item % width;
  if (slot >= job.slots) return;
  // h is (z - shift) * scale, where both belong to the column if z is the output, and otherwise to the row.
  const R bias = p.bias.data ? load_any<R>(p.bias.data, p.bias.dtype, column) : R(0);
  const R inverse = inverse_weight(p, p.weight.data ? load_any<R>(p.weight.data, p.weight.dtype, column) : R(1));
  const auto per_row = [&](const void* data) {
    return Array{p.z_is_output ? nullptr : const_cast<void*>(data), kDTypeOf<R>};
  };
  R dw = 0, db = 0;
  for_batches(slot, job.slots, p.shape.rows, [&](const Batch& rows) {
    const Batch elements = {rows.first * width + column, rows.step * width, rows.count};
    R g[kBatch], z[kBatch], shift[kBatch], scale[kBatch];
    elements.load(p.dy, R(0), g);
    elements.load(p.z, R(0), z);
    rows.load(per_row(p.mean), p.z_is_output ? bias : R(0), shift);
    rows.load(per_row(p.invvar), inverse, scale);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i < rows.count) dw += g[i] * ((z[i] - shift[i]) * scale[i]), db += g[i];
    }
  });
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
    for_batches(threadIdx.x / kWarp, warps, job.slots, [&](const Batch& slots) {
      R terms[kBatch];
      Batch{2 * width * slots.first + item, 2 * width * slots.step, slots.count}.load({p.workspace, kDTypeOf<R>}, R(0),
                                                                                      terms);
#pragma unroll
      for (R term : terms) sum += term;
    });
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
  const auto packed = [&](auto groups) {
    using P = typename decltype(groups)::Packs;
    job.group = Divider(groups.threads);
    const auto kernel = params.z_is_output ? packed_kernel<P, true> : packed_kernel<P, false>;
    const int threads = groups.threads * groups.per_block;
    const size_t shared = kReduceBytes<float, 2> + kFetchesEarly<P> * threads * P::kPacks * P::kCount * sizeof(float);
    const int blocks = lesser(job.slots / groups.per_block, resident_blocks(kernel, threads, shared));
    job.slots = blocks * groups.per_block;
    status = launch(kernel, blocks, threads, shared, stream, job);
  };
  if (shape.is_float64 ||
      !try_packed(shape.width, {params.z, params.dy, params.dx}, {params.weight, params.bias}, 2 * kMaxGroup, packed)) {
    status = launch(any_input_kernel<R>, shape.rows, threads_for_row(shape.width), kReduceBytes<R, 2>, stream, job);
    if (!status && params.workspace) {
      job.slots = ceil_div(job.slots, 4);  // A thread here has one column, where a packed kernel's has several.
      status = launch(any_parameters_kernel<R>, ceil_div(job.slots * shape.width, kColumnThreads), kColumnThreads, 0,
                      stream, job);
    }
  }
  if (status || !params.workspace) return status;
  const int threads = lesser(ceil_div(job.slots, 4), int{kFinishWarps}) * kWarp;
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
