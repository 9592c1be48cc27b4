// The backward kernels of LayerNorm and RMSNorm, over the rows of a contiguous [rows, width] matrix. With h the
// normalised input, a = dy * w, and E the mean over a row:
//   dx = invvar * (a - E[a] - h * E[a * h]) (no E[a] for RMS),  dw = sum of dy * h,  db = sum of dy
//
// A slot is a set of rows whose parts of dw and db are summed together. The slots' sums go to the workspace, as
// [dw, db][slot][width], and a last kernel adds the slots in a fixed order, so the result repeats bit for bit.
#include "layer_norm/rows.cuh"

namespace fusedops {
inline namespace layer_norm_gradient {

using Params = LayerNormBackwardParams;

// The packed kernel's slots are a multiple of this. All the rows of a slot then have the same alignment, which its row
// of the workspace shares. It is also a multiple of the groups in a block.
constexpr int kSlotStep = 8;

// The number of slots. It gives about two million partial sums of dw, and as many of db: enough threads for the largest
// GPU, and small beside its cache.
inline int slot_count(const NormShape& shape) {
  return static_cast<int>(
      round_up(lesser(shape.rows, greater<int64_t>(1, lesser<int64_t>((1 << 21) / shape.width, 4096))), kSlotStep));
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
template <class S>
struct Held {
  Pack z[S::kPacks], dy[S::kPacks];
  typename S::T loose_z, loose_dy;
  float mean, invvar;
};

// The sums of dw and db take so many registers that few threads are resident. To hide latency, each thread prefetches
// its next row where registers allow. The weights then stay in shared memory, because loads from global memory would
// queue behind the prefetch.
template <class S>
constexpr bool kFetchesEarly = S::kPacks * S::kCount <= 16;

template <class S, bool kFromOutput>
__global__ void __launch_bounds__(kMaxGroup) packed_kernel(const Job job) {
  using T = typename S::T;
  constexpr int kPacks = S::kPacks, kCount = S::kCount;
  constexpr bool kEarly = kFetchesEarly<S>;
  const Params& p = job.params;
  int slot = threadIdx.x;
  const int group = job.group.divisor, lane = job.group.peel(slot), width = static_cast<int>(p.shape.width);
  const float inverse_width = 1.f / width;
  slot += blockIdx.x * job.group.quotient(blockDim.x);
  const auto row_of = [&](const Array& matrix, int64_t row) { return static_cast<T*>(matrix.data) + row * width; };
  const S own(row_of(p.dx, slot), width, lane, group);
  const auto fetch = [&](int64_t row) {
    const bool real = row < p.shape.rows;
    Held<S> held = {};
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (!real || !own.has(i)) continue;
      held.z[i] = own.fetch(row_of(p.z, row), i);
      held.dy[i] = own.fetch(row_of(p.dy, row), i);
    }
    if (real && own.has_loose) held.loose_z = row_of(p.z, row)[own.loose], held.loose_dy = row_of(p.dy, row)[own.loose];
    if (real && p.mean) held.mean = static_cast<const float*>(p.mean)[row];
    if (real) held.invvar = static_cast<const float*>(p.invvar)[row];
    return held;
  };

  Pack* const kept = reinterpret_cast<Pack*>(shared_memory() + kReduceBytes<float, 2>) + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    if (!kEarly || !own.has(i)) break;
    float w[kCount];
    own.load_parameters(p.weight, i, 1, w);
#pragma unroll
    for (int e = 0; e < kCount; e += 4) kept[(i * kCount + e) / 4 * blockDim.x] = pack<float>(w + e);
  }
  const float loose_w = own.loose_parameter(p.weight, 1), loose_b = kFromOutput ? own.loose_parameter(p.bias, 0) : 0;

  float dw[kPacks][kCount] = {}, db[kPacks][kCount] = {}, loose_dw = 0, loose_db = 0;
  Held<S> next = {};
  if (kEarly) next = fetch(slot);
#pragma unroll 1
  for (int64_t row = slot; row - slot < p.shape.rows; row += job.slots) {
    const bool real = row < p.shape.rows;
    Held<S> held = kEarly ? next : fetch(row);
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (!real || !own.has(i)) continue;
      held.z[i] = own.settle(held.z[i], row_of(p.z, row), i);
      held.dy[i] = own.settle(held.dy[i], row_of(p.dy, row), i);
    }
    if (kEarly) next = fetch(row + job.slots);
    const auto normalised = [&](float z, float w, float b) {
      return kFromOutput ? (z - b) * inverse_weight(p, w) : (z - held.mean) * held.invvar;
    };
    // Unpacking twice takes fewer registers than keeping the values across the reduction.
    const auto for_pack = [&](int i, auto visit) {
      float z[kCount], g[kCount], w[kCount], b[kCount] = {};
      unpack<T>(held.z[i], z);
      unpack<T>(held.dy[i], g);
#pragma unroll
      for (int e = 0; kEarly && e < kCount; e += 4) unpack<float>(Pack(kept[(i * kCount + e) / 4 * blockDim.x]), w + e);
      if (!kEarly) own.load_parameters(p.weight, i, 1, w);
      if (kFromOutput) own.load_parameters(p.bias, i, 0, b);
#pragma unroll
      for (int e = 0; e < kCount; ++e) visit(e, g[e], g[e] * w[e], normalised(z[e], w[e], b[e]));
    };
    const float loose_g = widen(held.loose_dy), loose_a = loose_g * loose_w;
    const float loose_h = normalised(widen(held.loose_z), loose_w, loose_b);
    float sums[2] = {};
    if (real && own.has_loose)
      sums[0] = loose_a, sums[1] = loose_a * loose_h, loose_dw += loose_g * loose_h, loose_db += loose_g;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (!real || !own.has(i)) break;
      for_pack(i, [&](int e, float g, float a, float h) {
        sums[0] += a, sums[1] += a * h, dw[i][e] += g * h, db[i][e] += g;
      });
    }
    reduce(sums, group);
    const float shift = p.rms ? 0.f : sums[0] * inverse_width, tilt = sums[1] * inverse_width;
    const auto gradient = [&](float a, float h) { return held.invvar * (a - shift - h * tilt); };
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (!real || !own.has(i)) break;
      float dx[kCount];
      for_pack(i, [&](int e, float, float a, float h) { dx[e] = gradient(a, h); });
      own.store(row_of(p.dx, row), i, dx);
    }
    if (real && own.has_loose) row_of(p.dx, row)[own.loose] = narrow<T>(gradient(loose_a, loose_h));
  }

  if (!p.workspace) return;
  float* const dw_row = static_cast<float*>(p.workspace) + int64_t{slot} * width;
  float* const db_row = dw_row + int64_t{job.slots} * width;
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    if (!own.has(i)) break;
    own.store(dw_row, i, dw[i]);
    own.store(db_row, i, db[i]);
  }
  if (own.has_loose) dw_row[own.loose] = loose_dw, db_row[own.loose] = loose_db;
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
  static_cast<R*>(p.workspace)[slot * width + column] = dw;
  static_cast<R*>(p.workspace)[(job.slots + slot) * width + column] = db;
}

constexpr int kFinishWarps = 32;

// A block takes 32 of the 2 * width sums, and its warps share out the slots.
template <class R>
__global__ void __launch_bounds__(kFinishWarps* kWarp) finish_kernel(const Job job) {
  const Params& p = job.params;
  const int64_t width = p.shape.width, item = int64_t{blockIdx.x} * kWarp + threadIdx.x % kWarp;
  const int warps = blockDim.x / kWarp;
  R* const shared = reinterpret_cast<R*>(shared_memory());
  const int64_t top = item < width ? item : item + (job.slots - 1) * width;  // This sum's term of slot 0.
  R sum = 0;
  if (item < 2 * width) {
    for_batches(threadIdx.x / kWarp, warps, job.slots, [&](const Batch& slots) {
      R terms[kBatch];
      Batch{top + width * slots.first, width * slots.step, slots.count}.load({p.workspace, kDTypeOf<R>}, R(0), terms);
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
  bool is_packed = false;
  const auto packed = [&](auto groups) {
    using S = typename decltype(groups)::Shares;
    // Recovering h from the output of a long, unaligned row spills many registers, and is too rare for its code size.
    constexpr bool kRecovers = S::kAligned || S::kPacks == 2;
    is_packed = kRecovers || !params.z_is_output;
    if (!is_packed) return;
    job.group = Divider(groups.threads);
    const auto kernel = params.z_is_output ? packed_kernel<S, kRecovers> : packed_kernel<S, false>;
    const int threads = groups.threads * groups.per_block;
    const size_t shared = kReduceBytes<float, 2> + kFetchesEarly<S> * threads * S::kPacks * S::kCount * sizeof(float);
    const int resident = resident_blocks(kernel, threads, shared) * groups.per_block;
    job.slots = lesser(job.slots, greater(resident / kSlotStep, 1) * kSlotStep);
    status = launch(kernel, job.slots / groups.per_block, threads, shared, stream, job);
  };
  if (!shape.is_float64)
    try_packed(shape.width, {params.z, params.dy, params.dx}, {params.weight, params.bias}, 2 * kMaxGroup, packed);
  if (!is_packed) {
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
