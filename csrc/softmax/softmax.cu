// The forward and backward kernels of attention's softmax. softmax.h has the formulas, and row.cuh the terms.
//
// A group is the threads that share a row: a power of two below a warp, or whole warps. A thread holds kPacks packs at
// a time. For short rows these are one from each of kPacks rows, so that a warp's accesses are contiguous. Otherwise
// they are of one row, and the group's are a chunk. A row's last chunk stays in registers, and the others are read
// again, from the cache.
#include "softmax/softmax.h"

#include "common/reduce.cuh"
#include "softmax/row.cuh"

namespace fusedops {
inline namespace attention {

constexpr int kPacks = 4, kMaxGroup = 1024, kLeastBlock = 128;
// A forward block has several phases between its loads and its stores, which only other blocks can cover. So rows that
// would need a larger group take two chunks, and only the backward pass has groups past twice this. Prefetching later
// rows does not help: it pushes the first chunk out of the cache.
constexpr int kForwardGroup = 256;
constexpr int kCachedMask = 1 << 23;  // Bytes. A smaller mask of one image stays in the cache from head to head.
constexpr float kLog2E = 1.44269504f;

template <class Params>
struct Job {
  Params params;
  Layout layout;
  int64_t mask_size;
  Divider group;
  int groups, chunks;  // In a block, and in a row.
  bool heads_first;    // A block has one row, and neighbouring blocks take the heads that share a row of the mask.
};

// One thread's part of kRows rows.
template <int kRows>
struct Share {
  Row rows[kRows];
  int numbers[kRows], lane, group;

  template <class Params>
  __device__ __forceinline__ explicit Share(const Job<Params>& job) : group(job.group.divisor) {
    int slot = threadIdx.x, block = blockIdx.x;
    lane = job.group.peel(slot);
    if (kRows == 1 && job.heads_first) {
      const int head = job.layout.heads.peel(block), query = job.layout.queries.peel(block);
      block = (block * job.layout.heads.divisor + head) * job.layout.queries.divisor + query;
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      numbers[r] = (block * kRows + r) * job.groups + slot;
      rows[r] = Row(job.layout, numbers[r]);
    }
  }

  __device__ __forceinline__ int at(int chunk, int i) const {
    return (kRows == 1 ? (chunk * kPacks + i) * group + lane : lane) * kCount;
  }

  __device__ __forceinline__ void load(const void* data, int chunk, Pack (&to)[kPacks]) const {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) to[i] = rows[i % kRows].load(data, at(chunk, i));
  }

  __device__ __forceinline__ void load_ragged(const void* data, int chunk, Pack (&to)[kPacks]) const {
    if (kRows == 1 && rows[0].loadable == rows[0].used) return;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) rows[i % kRows].load_ragged(data, at(chunk, i), to[i]);
  }

  // The whole block must call it.
  template <class Combine>
  __device__ __forceinline__ void combine(float (&values)[kRows], Combine both, float neutral) const {
    if (kRows == 1 && group >= kWarp) return reduce(values, group, both, neutral);
#pragma unroll 1
    for (int distance = group / 2; distance; distance /= 2) {
#pragma unroll
      for (float& value : values) value = both(value, __shfl_xor_sync(kAllLanes, value, distance));
    }
  }
};

// In both kernels, the steps go forwards through the chunks to make the row's sums, and back to write its results. The
// step at which they turn does both.
template <class T, int kRows>
__global__ void __launch_bounds__(kRows == 1 ? kMaxGroup : kLeastBlock, kRows == 1 ? 1 : 6)
    forward_kernel(const Job<SoftmaxParams> job) {
  const SoftmaxParams& p = job.params;
  const Layout& layout = job.layout;
  const Share<kRows> own(job);
  const int turn = kRows == 1 ? job.chunks - 1 : 0;
  // A key that is left out becomes the infinity that the factor makes negative. So the factor is never 0.
  const float factor = p.scores.scale == 0 ? 1e-45f : p.scores.scale * kLog2E;
  const uint32_t absent = narrow<T>(factor > 0 ? -INFINITY : INFINITY).bits * 0x10001u;
  float largest[kRows], sum[kRows] = {};  // `largest` is finite even if every key is left out.
#pragma unroll
  for (float& value : largest) value = -3.4e38f;
#pragma unroll 1
  for (int step = 0; step <= 2 * turn; ++step) {
    const int chunk = lesser(step, 2 * turn - step);
    Pack loaded[kPacks];
    own.load(p.x, chunk, loaded);
    if (p.mask) {
      MaskRow masks[kRows];
      uint32_t words[kPacks][3];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        int image = own.numbers[r];
        const int query = layout.queries.peel(image);
        const int row = (p.mask_is_shared ? 0 : layout.heads.quotient(image)) * layout.queries.divisor + query;
        masks[r] = MaskRow(p.mask, job.mask_size, int64_t{row} * layout.keys, own.rows[r]);
      }
#pragma unroll
      for (int i = 0; i < kPacks; ++i) masks[i % kRows].load(own.rows[i % kRows], own.at(chunk, i), words[i]);
      own.load_ragged(p.x, chunk, loaded);
#pragma unroll
      for (int i = 0; i < kPacks; ++i)
        leave_out(masks[i % kRows].flags(own.rows[i % kRows], own.at(chunk, i), words[i]), absent, loaded[i]);
    } else {
      own.load_ragged(p.x, chunk, loaded);
    }
    float x[kPacks][kCount], before[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) before[r] = largest[r];
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (!own.rows[i % kRows].uses_all(own.at(chunk, i)))
        leave_out(own.rows[i % kRows].unused(own.at(chunk, i)), absent, loaded[i]);
      unpack<T>(loaded[i], x[i]);
#pragma unroll
      for (float& value : x[i]) largest[i % kRows] = fmaxf(largest[i % kRows], value *= factor);
    }
    if (step == turn) own.combine(largest, Largest{}, -INFINITY);
    if (kRows == 1 && step <= turn) sum[0] *= power_of_two(before[0] - largest[0]);
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      float total = 0;
#pragma unroll
      for (float& value : x[i]) total += value = power_of_two(value - largest[i % kRows]);
      if (step <= turn) sum[i % kRows] += total;
    }
    if (step < turn) continue;
    if (step == turn) own.combine(sum, Add{}, 0.f);
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const float share = sum[i % kRows] == 0 ? 0.f : __fdividef(1, sum[i % kRows]);
#pragma unroll
      for (float& value : x[i]) value *= share;
      own.rows[i % kRows].store(p.y, own.at(chunk, i), pack<T>(x[i]));
    }
  }
}

template <class T, int kRows>
__global__ void __launch_bounds__(kRows == 1 ? kMaxGroup : kLeastBlock, kRows == 1 ? 1 : 6)
    backward_kernel(const Job<SoftmaxBackwardParams> job) {
  const SoftmaxBackwardParams& p = job.params;
  const Share<kRows> own(job);
  const int turn = kRows == 1 ? job.chunks - 1 : 0;
  float sum[kRows] = {};
#pragma unroll 1
  for (int step = 0; step <= 2 * turn; ++step) {
    const int chunk = lesser(step, 2 * turn - step);
    Pack ys[kPacks], dys[kPacks];
    own.load(p.y, chunk, ys), own.load(p.dy, chunk, dys);
    own.load_ragged(p.y, chunk, ys), own.load_ragged(p.dy, chunk, dys);
    float y[kCount], dy[kCount];
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (!own.rows[i % kRows].uses_all(own.at(chunk, i))) {
        const Flags unused = own.rows[i % kRows].unused(own.at(chunk, i));
        leave_out(unused, 0, ys[i]), leave_out(unused, 0, dys[i]);
      }
      if (step > turn) continue;
      unpack<T>(ys[i], y), unpack<T>(dys[i], dy);
#pragma unroll
      for (int e = 0; e < kCount; ++e) sum[i % kRows] += y[e] * dy[e];
    }
    if (step < turn) continue;
    if (step == turn) own.combine(sum, Add{}, 0.f);
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      unpack<T>(ys[i], y), unpack<T>(dys[i], dy);
#pragma unroll
      for (int e = 0; e < kCount; ++e) dy[e] = p.scores.scale * y[e] * (dy[e] - sum[i % kRows]);
      own.rows[i % kRows].store(p.dx, own.at(chunk, i), pack<T>(dy));
    }
  }
}

template <class Params>
Status run(void (*for_short)(Job<Params>), void (*for_long)(Job<Params>), const Params& params, int64_t mask_size,
           bool is_forward, Stream stream) {
  const Scores& s = params.scores;
  const int64_t rows = s.batch * s.heads * s.queries;
  constexpr int64_t kMost = INT32_MAX - 2 * kMaxGroup * kPacks * kCount;  // The last block and chunk may reach beyond.
  if (rows > kMost || s.keys > kMost) return kTooLarge;
  // Rows start at multiples of the lowest bit of their length.
  const int64_t packs = ceil_div(s.keys + kCount - lesser<int64_t>(s.keys & -s.keys, kCount), kCount);
  // The forward pass pays most for each of a thread's rows, so it keeps one row a thread from a shorter length.
  const bool is_short = packs <= (s.keys % kCount ? kWarp : is_forward ? kWarp / 4 : kWarp / 2);
  const int most = !is_forward ? kMaxGroup : packs > 2 * kForwardGroup * kPacks ? 2 * kForwardGroup : kForwardGroup;
  const int64_t chunks = ceil_div(packs, most * kPacks);
  int group = 1;
  while (group < (is_short ? packs : ceil_div(packs, chunks * kPacks))) group += lesser(group, kWarp);
  const int groups = greater(kLeastBlock / group, 1);
  const Layout layout = {Divider(s.queries),       Divider(s.heads),        static_cast<int>(rows),
                         static_cast<int>(s.keys), rows * s.keys & -kCount, s.causal};
  const bool heads_first = mask_size && groups == 1 && s.queries * s.keys >= kCachedMask;
  const Job<Params> job = {params, layout, mask_size, Divider(group), groups, static_cast<int>(chunks), heads_first};
  return launch(is_short ? for_short : for_long, ceil_div(rows, groups * (is_short ? kPacks : 1)), group * groups,
                kReduceBytes<float, 1>, stream, job);
}

}  // namespace attention

Status softmax(const SoftmaxParams& p, Stream stream) {
  const int64_t mask_size = p.mask ? (p.mask_is_shared ? 1 : p.scores.batch) * p.scores.queries * p.scores.keys : 0;
  if (p.scores.dtype == DType::kFloat16)
    return run(forward_kernel<Half, kPacks>, forward_kernel<Half, 1>, p, mask_size, true, stream);
  return run(forward_kernel<BFloat16, kPacks>, forward_kernel<BFloat16, 1>, p, mask_size, true, stream);
}

Status softmax_backward(const SoftmaxBackwardParams& p, Stream stream) {
  if (p.scores.dtype == DType::kFloat16)
    return run(backward_kernel<Half, kPacks>, backward_kernel<Half, 1>, p, 0, false, stream);
  return run(backward_kernel<BFloat16, kPacks>, backward_kernel<BFloat16, 1>, p, 0, false, stream);
}

}  // namespace fusedops
