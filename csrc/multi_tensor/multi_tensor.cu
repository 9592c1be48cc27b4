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

// Converting a value waits for its load, so the bits are fetched first and widened later.
__device__ __forceinline__ Pack load_quad(const void* data, DType dtype, int quad) {
  if (dtype == DType::kFloat32) return static_cast<const Pack*>(data)[quad];
  const Words<2> bits = static_cast<const Words<2>*>(data)[quad];
  return {{bits.word[0], bits.word[1]}};
}

__device__ __forceinline__ void widen_quad(const Pack& bits, DType dtype, float* out) {
  unpack<float>(bits, out);
  if (dtype == DType::kFloat16) unpack<Half>(Words<2>{{bits.word[0], bits.word[1]}}, out);
  if (dtype == DType::kBFloat16) unpack<BFloat16>(Words<2>{{bits.word[0], bits.word[1]}}, out);
}

__device__ __forceinline__ void store_quad(void* data, DType dtype, int quad, const float* in) {
  if (dtype == DType::kFloat32) {
    static_cast<Pack*>(data)[quad] = pack<float>(in);
  } else {
    static_cast<Words<2>*>(data)[quad] = dtype == DType::kFloat16 ? pack<Half, 2>(in) : pack<BFloat16, 2>(in);
  }
}

template <class Rule>
__device__ __forceinline__ void apply_chunk(Op<Rule>& op, const Entry& entry, void* const* data, int64_t begin,
                                            int count) {
  constexpr int kLists = Op<Rule>::kLists, kInFlight = kLists <= 2 ? 4 : 2;
  const unsigned present = (1u << entry.lists) - 1, reads = op.reads & present, writes = op.writes & present;
  // Views of a flat buffer start anywhere, but usually at the same place in every list. Quads begin after a head of up
  // to three elements.
  const auto index_of = [&](int l) {
    return static_cast<int>(reinterpret_cast<uintptr_t>(data[l]) >> (entry.dtype[l] == DType::kFloat32 ? 2 : 1) & 3);
  };
  bool aligned = true;
#pragma unroll
  for (int l = 1; l < kLists; ++l) aligned &= l >= entry.lists || index_of(l) == index_of(0);
  const int head = aligned ? lesser(-index_of(0) & 3, count) : 0, quads = aligned ? (count - head) / kQuad : 0;
  void* body[kLists];
#pragma unroll
  for (int l = 0; l < kLists; ++l)
    body[l] = static_cast<char*>(data[l]) + (begin + head) * (entry.dtype[l] == DType::kFloat32 ? 4 : 2);
#pragma unroll 1
  for (int first = threadIdx.x; first < quads; first += kInFlight * kThreads) {
    Pack bits[kInFlight][kLists] = {};
#pragma unroll
    for (int i = 0; i < kInFlight * kLists; ++i) {
      const int l = i % kLists, quad = first + i / kLists * kThreads;
      if (reads >> l & 1 && quad < quads) bits[i / kLists][l] = load_quad(body[l], entry.dtype[l], quad);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kThreads >= quads) break;
      float values[kLists][kQuad];
#pragma unroll
      for (int l = 0; l < kLists; ++l) widen_quad(bits[i][l], entry.dtype[l], values[l]);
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
        if (writes >> l & 1) store_quad(body[l], entry.dtype[l], first + i * kThreads, values[l]);
      }
    }
  }
  // The elements outside the quads, counted from the body: the head's are negative. Several are loaded at once, since
  // lists that are aligned differently have no quads.
  constexpr int kLoose = kLists <= 2 ? 8 : 4;
  const int loose = count - quads * kQuad;
  const auto place = [&](int i) { return i < head ? i - head : i - head + quads * kQuad; };
#pragma unroll 1
  for (int first = threadIdx.x; first < loose; first += kLoose * kThreads) {
    Pack bits[kLoose][kLists] = {};
#pragma unroll
    for (int i = 0; i < kLoose * kLists; ++i) {
      const int l = i % kLists, at = first + i / kLists * kThreads;
      if (!(reads >> l & 1) || at >= loose) continue;
      bits[i / kLists][l].word[0] = entry.dtype[l] == DType::kFloat32
                                        ? static_cast<const uint32_t*>(body[l])[place(at)]
                                        : static_cast<const uint16_t*>(body[l])[place(at)];
    }
#pragma unroll
    for (int i = 0; i < kLoose; ++i) {
      if (first + i * kThreads >= loose) break;
      float element[kLists];
#pragma unroll
      for (int l = 0; l < kLists; ++l) {
        float values[kQuad];
        widen_quad(bits[i][l], entry.dtype[l], values);
        element[l] = values[0];
      }
      op(element);
#pragma unroll
      for (int l = 0; l < kLists; ++l) {
        if (writes >> l & 1) store_any(body[l], entry.dtype[l], place(first + i * kThreads), element[l]);
      }
    }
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
