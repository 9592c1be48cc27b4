// Applies one elementwise rule, such as a step of Adam, to several lists of tensors. rules.cuh has each rule's formula.
//
// Entry i is tensor i of every list. Its tensors are dense and in the same memory order, and each has its own dtype,
// which is read at run time. A chunk is kChunk elements of one entry, and is the work of one block. The table of
// addresses travels in the launch's parameters, so nothing is copied or allocated and a CUDA graph can capture it.
#include "multi_tensor/multi_tensor.h"

#include <type_traits>

#include "common/reduce.cuh"
#include "multi_tensor/rules.cuh"

namespace fusedops {
inline namespace multi_tensor_engine {

constexpr int kThreads = 256;
// Elements in one access: 16 bytes of float32, or 8 of a 16-bit type.
constexpr int kQuad = 4;

template <int kLists>
struct Table {
  // What 4 KB of parameters leave room for, beside the largest rule.
  static constexpr int kCapacity = 3800 / (9 * kLists + 12);
  void* address[kLists][kCapacity];
  int64_t size[kCapacity];
  int first_block[kCapacity + 1];
  uint8_t dtype[kLists][kCapacity];
};

template <class Rule>
struct Job {
  Table<Op<Rule>::kLists> table;
  int lists, entries, first_entry, all_entries;
  int* flag;
  const int* skip;
  float *norms, *partials;
  bool largest;
  Rule rule;
};

struct Combine {
  bool largest;
  __device__ __forceinline__ float operator()(float a, float b) const { return largest ? fmaxf(a, b) : a + b; }
};

// One list's part of a chunk, from its first quad on. A list that is not aligned there moves its quads by elements.
struct Quads {
  void* data;
  DType dtype;
  bool aligned;

  // Converting a value waits for its load, so the bits are fetched first and widened later.
  __device__ __forceinline__ Pack load(int quad) const {
    if (aligned && dtype == DType::kFloat32) return static_cast<const Pack*>(data)[quad];
    if (aligned) {
      const Words<2> bits = static_cast<const Words<2>*>(data)[quad];
      return {{bits.word[0], bits.word[1]}};
    }
    const auto elements = [&](const auto* from) { return Pack{{from[0], from[1], from[2], from[3]}}; };
    return dtype == DType::kFloat32 ? elements(static_cast<const uint32_t*>(data) + quad * kQuad)
                                    : elements(static_cast<const uint16_t*>(data) + quad * kQuad);
  }

  __device__ __forceinline__ void widen(const Pack& bits, float* out) const {
    unpack<float>(bits, out);
    if (dtype == DType::kFloat32) return;
    Words<2> pairs = {{bits.word[0], bits.word[1]}};
    if (!aligned) pairs = {{bits.word[0] | bits.word[1] << 16, bits.word[2] | bits.word[3] << 16}};
    dtype == DType::kFloat16 ? unpack<Half>(pairs, out) : unpack<BFloat16>(pairs, out);
  }

  __device__ __forceinline__ void store(int quad, const float* in) const {
    if (dtype == DType::kFloat32) {
      if (aligned) static_cast<Pack*>(data)[quad] = pack<float>(in);
#pragma unroll
      for (int e = 0; !aligned && e < kQuad; ++e) static_cast<float*>(data)[quad * kQuad + e] = in[e];
      return;
    }
    const Words<2> pairs = dtype == DType::kFloat16 ? pack<Half, 2>(in) : pack<BFloat16, 2>(in);
    if (aligned) static_cast<Words<2>*>(data)[quad] = pairs;
#pragma unroll
    for (int e = 0; !aligned && e < kQuad; ++e)
      static_cast<uint16_t*>(data)[quad * kQuad + e] = static_cast<uint16_t>(pairs.word[e / 2] >> e % 2 * 16);
  }
};

template <class Rule>
__device__ __forceinline__ void apply_chunk(Op<Rule>& op, const Entry& entry, void* const* data, int64_t begin,
                                            int count) {
  constexpr int kLists = Op<Rule>::kLists, kInFlight = kLists <= 2 ? 4 : 2;
  const unsigned present = (1u << entry.lists) - 1, reads = op.reads & present, writes = op.writes & present;
  // Views of a flat buffer start anywhere. Quads begin after a head of up to three elements, which aligns them in the
  // last list: that one is a result or a state.
  const auto index_of = [&](int l) {
    return static_cast<int>(reinterpret_cast<uintptr_t>(data[l]) >> (entry.dtype[l] == DType::kFloat32 ? 2 : 1) & 3);
  };
  int start = 0;
#pragma unroll
  for (int l = 0; l < kLists; ++l) start = l < entry.lists ? index_of(l) : start;
  const int head = lesser(-start & 3, count), quads = (count - head) / kQuad;
  Quads body[kLists];
#pragma unroll
  for (int l = 0; l < kLists; ++l) {
    body[l] = {static_cast<char*>(data[l]) + (begin + head) * (entry.dtype[l] == DType::kFloat32 ? 4 : 2),
               entry.dtype[l], index_of(l) == start};
  }
#pragma unroll 1
  for (int first = threadIdx.x; first < quads; first += kInFlight * kThreads) {
    Pack bits[kInFlight][kLists] = {};
#pragma unroll
    for (int i = 0; i < kInFlight * kLists; ++i) {
      const int l = i % kLists, quad = first + i / kLists * kThreads;
      if (reads >> l & 1 && quad < quads) bits[i / kLists][l] = body[l].load(quad);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kThreads >= quads) break;
      float values[kLists][kQuad];
#pragma unroll
      for (int l = 0; l < kLists; ++l) body[l].widen(bits[i][l], values[l]);
#pragma unroll
      for (int e = 0; e < kQuad; ++e) {
        float element[kLists];
#pragma unroll
        for (int l = 0; l < kLists; ++l) element[l] = values[l][e];
        op(element);
#pragma unroll
        for (int l = 0; l < kLists; ++l) values[l][e] = element[l];
      }
#pragma unroll
      for (int l = 0; l < kLists; ++l) {
        if (writes >> l & 1) body[l].store(first + i * kThreads, values[l]);
      }
    }
  }
  // The up to six elements outside the quads, counted from the first quad: the head's are negative.
  const int own = threadIdx.x, loose = own - head + (own < head ? 0 : quads * kQuad);
  if (head + loose >= count) return;
  float element[kLists];
#pragma unroll
  for (int l = 0; l < kLists; ++l)
    element[l] = reads >> l & 1 ? load_any<float>(body[l].data, entry.dtype[l], loose) : 0;
  op(element);
#pragma unroll
  for (int l = 0; l < kLists; ++l) {
    if (writes >> l & 1) store_any(body[l].data, entry.dtype[l], loose, element[l]);
  }
}

template <class Rule>
__global__ void __launch_bounds__(kThreads) chunk_kernel(const Job<Rule> job) {
  constexpr int kLists = Op<Rule>::kLists;
  // Find the last entry that starts at or before this block. An empty entry starts where the next one does, so it is
  // never found.
  int low = 0;
  for (int high = job.entries; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (job.table.first_block[middle] <= int(blockIdx.x)) {
      low = middle;
    } else {
      high = middle;
    }
  }
  Entry entry = {job.first_entry + low, job.lists};
  void* data[kLists];
#pragma unroll
  for (int l = 0; l < kLists; ++l) data[l] = job.table.address[l][low], entry.dtype[l] = DType(job.table.dtype[l][low]);

  Op<Rule> op(job.rule, entry);
  const int64_t begin = int64_t{int(blockIdx.x) - job.table.first_block[low]} * kChunk;
  if (!job.skip || !*job.skip) {
    apply_chunk(op, entry, data, begin, static_cast<int>(lesser<int64_t>(job.table.size[low] - begin, kChunk)));
  }
  if (op.bad && job.flag) *job.flag = 1;
  if constexpr (Op<Rule>::kNorms > 0) {
    reduce(op.sums, kThreads, Combine{job.largest});
    if (threadIdx.x < 2) job.partials[2 * int64_t{blockIdx.x} + threadIdx.x] = threadIdx.x ? op.sums[1] : op.sums[0];
  }
}

// A block per entry.
template <class Rule>
__global__ void __launch_bounds__(kThreads) norms_kernel(const Job<Rule> job) {
  const Combine combine = {job.largest};
  float sums[2] = {};
  for (int64_t i = job.table.first_block[blockIdx.x] + threadIdx.x; i < job.table.first_block[blockIdx.x + 1];
       i += kThreads) {
    sums[0] = combine(sums[0], job.partials[2 * i]);
    sums[1] = combine(sums[1], job.partials[2 * i + 1]);
  }
  reduce(sums, kThreads, combine);
  if (threadIdx.x >= Op<Rule>::kNorms) return;
  const float sum = threadIdx.x ? sums[1] : sums[0];
  job.norms[threadIdx.x * job.all_entries + job.first_entry + blockIdx.x] = job.largest ? sum : sqrtf(sum);
  if (!is_finite(sum) && job.flag) *job.flag = 1;
}

struct TotalJob {
  float* total;
  const float* norms;
  int count;
  bool largest;
  int* flag;
};

__global__ void __launch_bounds__(kThreads) total_kernel(const TotalJob job) {
  const Combine combine = {job.largest};
  float sum[1] = {};
  for (int i = threadIdx.x; i < job.count; i += kThreads)
    sum[0] = combine(sum[0], job.norms[i] * (job.largest ? 1.f : job.norms[i]));
  reduce(sum, kThreads, combine);
  if (threadIdx.x) return;
  *job.total = job.largest ? sum[0] : sqrtf(sum[0]);
  if (!is_finite(sum[0]) && job.flag) *job.flag = 1;
}

}  // namespace multi_tensor_engine

template <class Rule>
Status multi_tensor(const MultiTensorParams<Rule>& params, Stream stream) {
  constexpr int kLists = Op<Rule>::kLists, kNorms = Op<Rule>::kNorms;
  constexpr size_t kShared = kNorms ? kReduceBytes<float, 2> : 0;
  const TensorLists& tensors = params.tensors;
  const int count = tensors.entries(), lists = tensors.lists();
  Job<Rule> job = {{},    lists,      0, 0, count, params.flag, params.skip, params.norms, params.workspace,
                   false, params.rule};
  if constexpr (std::is_same_v<Rule, NormRule>) job.largest = params.rule.largest;

  for (; job.first_entry < count; job.first_entry += job.entries) {
    job.entries = lesser(count - job.first_entry, int{Table<kLists>::kCapacity});
    int64_t blocks = 0;
    for (int i = 0; i < job.entries; ++i) {
      const int at = job.first_entry + i;
      for (int l = 0; l < kLists; ++l) {
        const int64_t* const tensor = l < lists ? tensors.words + tensors.tensor_at(at, l) : nullptr;
        job.table.address[l][i] = tensor ? reinterpret_cast<void*>(tensor[0]) : nullptr;
        job.table.dtype[l][i] = static_cast<uint8_t>(tensor ? tensor[1] : int(DType::kFloat32));
      }
      job.table.size[i] = tensors.words[tensors.size_at(at)];
      blocks += ceil_div(job.table.size[i], kChunk);
      job.table.first_block[i + 1] = static_cast<int>(blocks);
    }
    Status status = blocks ? launch(chunk_kernel<Rule>, blocks, kThreads, kShared, stream, job) : nullptr;
    if constexpr (kNorms > 0) {
      if (!status) status = launch(norms_kernel<Rule>, job.entries, kThreads, kShared, stream, job);
    }
    if (status) return status;
  }
  if (!std::is_same_v<Rule, NormRule>) return nullptr;
  return launch(total_kernel, 1, kThreads, kShared, stream,
                TotalJob{params.norms + count, params.norms, count, job.largest, params.flag});
}

template Status multi_tensor(const MultiTensorParams<ScaleRule>&, Stream);
template Status multi_tensor(const MultiTensorParams<AxpbyRule>&, Stream);
template Status multi_tensor(const MultiTensorParams<NormRule>&, Stream);
template Status multi_tensor(const MultiTensorParams<SgdRule>&, Stream);
template Status multi_tensor(const MultiTensorParams<AdamRule>&, Stream);
template Status multi_tensor(const MultiTensorParams<AmsGradRule>&, Stream);
template Status multi_tensor(const MultiTensorParams<AdagradRule>&, Stream);
template Status multi_tensor(const MultiTensorParams<NovoGradRule>&, Stream);
template Status multi_tensor(const MultiTensorParams<LambRule>&, Stream);
template Status multi_tensor(const MultiTensorParams<TrustRule>&, Stream);
template Status multi_tensor(const MultiTensorParams<LambFinishRule>&, Stream);

}  // namespace fusedops
