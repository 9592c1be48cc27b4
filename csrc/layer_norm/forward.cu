// The forward kernels of LayerNorm and RMSNorm, over the rows of a contiguous [rows, width] matrix:
//   y = w * (x - mean) * invvar + b,  invvar = 1 / sqrt(E[(x - mean)^2] + eps),  mean = E[x], or 0 for RMS
//
// A group is the threads that share a row; rows.cuh says how they divide it. The variance is taken about the mean, in a
// second sum, which stays accurate when the mean is large.
#include "layer_norm/rows.cuh"

namespace fusedops {
inline namespace layer_norm_forward {

struct Job {
  LayerNormParams params;
  Divider group;
};

template <class S>
__global__ void __launch_bounds__(kMaxGroup, 2) packed_kernel(const Job job) {
  using T = typename S::T;
  constexpr int kPacks = S::kPacks, kCount = S::kCount;
  const LayerNormParams& p = job.params;
  int slot = threadIdx.x;
  const int group = job.group.divisor, lane = job.group.peel(slot);
  const int64_t row = int64_t{blockIdx.x} * job.group.quotient(blockDim.x) + slot;
  const int width = row < p.shape.rows ? static_cast<int>(p.shape.width) : 0;
  const float inverse_width = 1.f / static_cast<int>(p.shape.width);
  const T* const from = static_cast<const T*>(p.x.data) + row * width;
  T* const to = static_cast<T*>(p.y.data) + row * width;
  const S own(to, width, lane, group);

  Pack loaded[kPacks] = {};
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    if (own.has(i)) loaded[i] = own.fetch(from, i);
  }
  float x[kPacks][kCount], loose = own.has_loose ? widen(from[own.loose]) : 0.f;
#pragma unroll
  for (int i = 0; i < kPacks; ++i) unpack<T>(own.has(i) ? own.settle(loaded[i], from, i) : loaded[i], x[i]);
  float sum[1] = {};
  if (p.mean) {
    sum[0] = loose;
#pragma unroll
    for (int i = 0; i < kPacks * kCount; ++i) sum[0] += x[i / kCount][i % kCount];
    reduce(sum, group);
  }
  const float mean = sum[0] * inverse_width;
  if (own.has_loose) loose -= mean;
  float squares[1] = {loose * loose};
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    if (!own.has(i)) break;
#pragma unroll
    for (float& value : x[i]) value -= mean, squares[0] += value * value;
  }
  reduce(squares, group);
  const float invvar = 1 / sqrtf(squares[0] * inverse_width + static_cast<float>(p.eps));

#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    if (!own.has(i)) break;
    float w[kCount], b[kCount];
    own.load_parameters(p.weight, i, 1, w);
    own.load_parameters(p.bias, i, 0, b);
#pragma unroll
    for (int e = 0; e < kCount; ++e) x[i][e] = x[i][e] * invvar * w[e] + b[e];
    own.store(to, i, x[i]);
  }
  if (own.has_loose)
    to[own.loose] = narrow<T>(loose * invvar * own.loose_parameter(p.weight, 1) + own.loose_parameter(p.bias, 0));
  if (lane || !width) return;
  static_cast<float*>(p.invvar)[row] = invvar;
  if (p.mean) static_cast<float*>(p.mean)[row] = mean;
}

template <class R>
__global__ void __launch_bounds__(kMaxGroup, sizeof(R) == 4 ? 2 : 1) any_kernel(const LayerNormParams p) {
  const int64_t width = p.shape.width, first = blockIdx.x * width;
  const R share = 1 / static_cast<R>(width);
  R x[kBatch], sum[1] = {}, squares[1] = {};
  bool held = false;  // A row of one batch a thread is read only once.
  const auto for_row = [&](auto visit) {
    for_batches(threadIdx.x, blockDim.x, width, [&](const Batch& columns) {
      if (!held) columns.shifted(first).load(p.x, R(0), x);
      visit(columns);
    });
    held = width <= kBatch * blockDim.x;
  };
  if (p.mean) {
    for_row([&](const Batch&) {
#pragma unroll
      for (R value : x) sum[0] += value;
    });
    reduce(sum, blockDim.x);
  }
  const R mean = sum[0] * share;
  for_row([&](const Batch& columns) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) squares[0] += i < columns.count ? (x[i] - mean) * (x[i] - mean) : R(0);
  });
  reduce(squares, blockDim.x);
  const R invvar = 1 / sqrt(squares[0] * share + static_cast<R>(p.eps));
  for_row([&](const Batch& columns) {
    R w[kBatch], y[kBatch];
    columns.load(p.weight, R(1), w);
    columns.load(p.bias, R(0), y);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) y[i] += (x[i] - mean) * invvar * w[i];
    columns.shifted(first).store(p.y, y);
  });
  if (threadIdx.x) return;
  static_cast<R*>(p.invvar)[blockIdx.x] = invvar;
  if (p.mean) static_cast<R*>(p.mean)[blockIdx.x] = mean;
}

}  // namespace layer_norm_forward

Status layer_norm(const LayerNormParams& params, Stream stream) {
  const NormShape& shape = params.shape;
  Status status = nullptr;
  const auto packed = [&](auto groups) {
    status =
        launch(packed_kernel<typename decltype(groups)::Shares>, ceil_div(shape.rows, groups.per_block),
               groups.threads * groups.per_block, kReduceBytes<float, 1>, stream, Job{params, Divider(groups.threads)});
  };
  if (!shape.is_float64 &&
      try_packed(shape.width, {params.x, params.y}, {params.weight, params.bias}, 2 * kWarp, packed))
    return status;
  return launch(shape.is_float64 ? any_kernel<double> : any_kernel<float>, shape.rows, threads_for_row(shape.width),
                kReduceBytes<double, 1>, stream, params);
}

}  // namespace fusedops
