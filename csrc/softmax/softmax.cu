// The forward and backward kernels of attention's softmax. softmax.h has the formulas and the layout.
//
// A group is the threads that share a row: a power of two below a warp, or whole warps. A row is moved as the aligned
// packs that it overlaps, so its first and last pack may be shared with other rows. A chunk is kPacks packs for each
// thread of the group. A row of one chunk stays in registers, and a longer one is read again, from the cache.
#include "softmax/softmax.h"

#include "common/numeric.cuh"
#include "common/reduce.cuh"

namespace fusedops {
inline namespace attention {

constexpr int kPacks = 4, kCount = 8, kMaxGroup = 512, kLeastBlock = 128;
constexpr float kLog2E = 1.44269504f;

template <class Params>
struct Job {
  Params params;
  Divider group, queries, heads;
  int rows, chunks;
};

// One thread's share of a row. Positions count from the start of the row's first pack.
struct Row {
  int64_t start;         // Of that pack, in the tensor.
  int first, used, end;  // The row is [first, end), and the causal rule leaves out [used, end).
  int lane, group, image, query;

  template <class Params>
  __device__ __forceinline__ explicit Row(const Job<Params>& job) : group(job.group.divisor) {
    const Scores& s = job.params.scores;
    int slot = threadIdx.x;
    lane = job.group.peel(slot);
    image = blockIdx.x * job.group.quotient(blockDim.x) + slot;
    const int keys = image < job.rows ? static_cast<int>(s.keys) : 0;
    first = int64_t{image} * keys % kCount, start = int64_t{image} * keys - first;
    query = job.queries.peel(image), image = job.heads.quotient(image);
    end = first + keys, used = s.causal ? lesser(first + query + 1, end) : end;
  }

  __device__ __forceinline__ int at(int chunk, int i) const { return ((chunk * kPacks + i) * group + lane) * kCount; }
  __device__ __forceinline__ bool is_inside(int position) const {
    return position >= first && position + kCount <= end;
  }
  __device__ __forceinline__ bool uses(int position) const { return position >= first && position < used; }

  // The result's elements outside [first, used) mean nothing.
  template <class T>
  __device__ __forceinline__ Pack load(const void* data, int position) const {
    const T* const from = static_cast<const T*>(data) + start + position;
    if (position >= used) return {};
    if (is_inside(position)) return load_read_only(reinterpret_cast<const Pack*>(from));
    return gather(from, 1, first - position, used - position);
  }

  // Elements outside [first, used) become `absent`.
  template <class T>
  __device__ __forceinline__ void widen_pack(const Pack& loaded, int position, float factor, float absent,
                                             float (&values)[kCount]) const {
    unpack<T>(loaded, values);
#pragma unroll
    for (float& value : values) value *= factor;
    if (position >= first && position + kCount <= used) return;
#pragma unroll
    for (int e = 0; e < kCount; ++e) values[e] = uses(position + e) ? values[e] : absent;
  }

  template <class T>
  __device__ __forceinline__ void store(void* data, int position, const float (&values)[kCount]) const {
    T* const to = static_cast<T*>(data) + start + position;
    const Pack packed = pack<T>(values);
    if (is_inside(position)) {
      *reinterpret_cast<Pack*>(to) = packed;
    } else if (position < end) {
#pragma unroll
      for (int e = 0; e < kCount; ++e) {
        if (position + e >= first && position + e < end) to[e] = {uint16_t(packed.word[e / 2] >> e % 2 * 16)};
      }
    }
  }

  // The mask's bytes for one pack. `mask` is that of position 0.
  __device__ __forceinline__ uint64_t load_mask(const uint8_t* mask, int position) const {
    const uint8_t* const from = mask + position;
    if (is_inside(position) && reinterpret_cast<uintptr_t>(from) % kCount == 0)
      return *reinterpret_cast<const uint64_t*>(from);
    uint64_t bytes = 0;
#pragma unroll 1
    for (int e = greater(first - position, 0); e < lesser(used - position, kCount); ++e)
      bytes |= uint64_t{from[e]} << 8 * e;
    return bytes;
  }

  // The whole block must call it.
  template <class Combine>
  __device__ __forceinline__ float combined(float value, Combine combine, float neutral) const {
    float values[1] = {value};
    if (group >= kWarp) {
      reduce(values, group, combine, neutral);
      return values[0];
    }
#pragma unroll 1
    for (int distance = group / 2; distance; distance /= 2)
      value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
    return value;
  }
};

// exp(value - largest). `largest` is -inf only if all values are, and the result is then 0.
__device__ __forceinline__ float weight_of(float value, float largest) {
  return exp2f((value - (largest == -INFINITY ? 0.f : largest)) * kLog2E);
}

// In both kernels, the first `chunks` steps make the row's sums, and the rest write its results.
template <class T>
__global__ void __launch_bounds__(kMaxGroup, 2) forward_kernel(const Job<SoftmaxParams> job) {
  const SoftmaxParams& p = job.params;
  const Row row(job);
  const int64_t mask_start = ((p.mask_is_shared ? 0 : row.image) * p.scores.queries + row.query) * p.scores.keys;
  float x[kPacks][kCount], largest = -INFINITY, sum = 0;
#pragma unroll 1
  for (int step = 0; step < 2 * job.chunks; ++step) {
    const int chunk = step < job.chunks ? step : step - job.chunks;
    if (step == 0 || job.chunks > 1) {
      Pack loaded[kPacks];
      uint64_t masks[kPacks] = {};
#pragma unroll
      for (int i = 0; i < kPacks; ++i) loaded[i] = row.load<T>(p.x, row.at(chunk, i));
#pragma unroll
      for (int i = 0; p.mask && i < kPacks; ++i)
        masks[i] = row.load_mask(p.mask + (mask_start - row.first), row.at(chunk, i));
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        row.widen_pack<T>(loaded[i], row.at(chunk, i), p.scores.scale, -INFINITY, x[i]);
#pragma unroll
        for (int e = 0; e < kCount; ++e) x[i][e] = masks[i] >> 8 * e & 0xff ? -INFINITY : x[i][e];
      }
    }
    if (step < job.chunks) {
      const float before = largest;
#pragma unroll
      for (int i = 0; i < kPacks * kCount; ++i) largest = fmaxf(largest, x[i / kCount][i % kCount]);
      sum *= weight_of(before, largest);
#pragma unroll
      for (int i = 0; i < kPacks * kCount; ++i) sum += weight_of(x[i / kCount][i % kCount], largest);
      if (step + 1 < job.chunks) continue;
      const float own = largest;
      largest = row.combined(own, Largest{}, -INFINITY);
      sum = row.combined(sum * weight_of(own, largest), Add{}, 0.f);
      continue;
    }
    const float share = sum == 0 ? 0.f : 1 / sum;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      float y[kCount];
#pragma unroll
      for (int e = 0; e < kCount; ++e) y[e] = weight_of(x[i][e], largest) * share;
      row.store<T>(p.y, row.at(chunk, i), y);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kMaxGroup, 2) backward_kernel(const Job<SoftmaxBackwardParams> job) {
  const SoftmaxBackwardParams& p = job.params;
  const Row row(job);
  Pack loaded[kPacks][2];
  float sum = 0;
#pragma unroll 1
  for (int step = 0; step < 2 * job.chunks; ++step) {
    const int chunk = step < job.chunks ? step : step - job.chunks;
    if (step == 0 || job.chunks > 1) {
#pragma unroll
      for (int i = 0; i < 2 * kPacks; ++i) loaded[i / 2][i % 2] = row.load<T>(i % 2 ? p.dy : p.y, row.at(chunk, i / 2));
    }
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      float y[kCount], dy[kCount];
      row.widen_pack<T>(loaded[i][0], row.at(chunk, i), 1, 0, y);
      row.widen_pack<T>(loaded[i][1], row.at(chunk, i), 1, 0, dy);
      if (step < job.chunks) {
#pragma unroll
        for (int e = 0; e < kCount; ++e) sum += y[e] * dy[e];
        continue;
      }
#pragma unroll
      for (int e = 0; e < kCount; ++e) dy[e] = p.scores.scale * y[e] * (dy[e] - sum);
      row.store<T>(p.dx, row.at(chunk, i), dy);
    }
    if (step + 1 == job.chunks) sum = row.combined(sum, Add{}, 0.f);
  }
}

template <class Params>
Status run(void (*kernel)(Job<Params>), const Params& params, Stream stream) {
  const Scores& s = params.scores;
  const int64_t rows = s.batch * s.heads * s.queries;
  constexpr int64_t kMost = INT32_MAX - 2 * kMaxGroup * kPacks * kCount;  // The last block and chunk may reach beyond.
  if (rows > kMost || s.keys > kMost) return kTooLarge;
  const int64_t packs = ceil_div(s.keys + (s.keys % kCount ? kCount - 1 : 0), kCount);
  const int64_t chunks = ceil_div(packs, kMaxGroup * kPacks), threads = ceil_div(packs, chunks * kPacks);
  int group = 2;  // Two packs are one 32-byte memory sector.
  while (group < threads) group += lesser(group, kWarp);
  const int per_block = greater(kLeastBlock / group, 1);
  const Job<Params> job = {params,           Divider(group),         Divider(s.queries),
                           Divider(s.heads), static_cast<int>(rows), static_cast<int>(chunks)};
  return launch(kernel, ceil_div(rows, per_block), group * per_block, kReduceBytes<float, 1>, stream, job);
}

}  // namespace attention

Status softmax(const SoftmaxParams& params, Stream stream) {
  return run(params.scores.dtype == DType::kFloat16 ? forward_kernel<Half> : forward_kernel<BFloat16>, params, stream);
}

Status softmax_backward(const SoftmaxBackwardParams& params, Stream stream) {
  const bool is_half = params.scores.dtype == DType::kFloat16;
  return run(is_half ? backward_kernel<Half> : backward_kernel<BFloat16>, params, stream);
}

}  // namespace fusedops
