// A block takes one chunk of one tensor. The buffer has no padding, so it is aligned only to an element.
#include "pack/pack.h"

#include "common/integer.cuh"

namespace fusedops {
inline namespace packing {

constexpr int kThreads = 256, kAhead = 16, kWords = kThreads * kAhead;
constexpr int kTensors = 192;  // As many as fit in a kernel's 4 KB of parameters.

struct Job {
  uint32_t* packed;
  bool* differs;
  const uint32_t* tensors[kTensors];
  int64_t starts[kTensors + 1];  // In `packed`.
  int first_blocks[kTensors + 1], count;
};
static_assert(sizeof(Job) <= 4096);

__global__ void __launch_bounds__(kThreads) pack_kernel(const Job job) {
  int tensor = 0;
  for (int end = job.count; end - tensor > 1;) {
    const int middle = (tensor + end) / 2;
    (job.first_blocks[middle] <= static_cast<int>(blockIdx.x) ? tensor : end) = middle;
  }
  const int64_t first = int64_t{static_cast<int>(blockIdx.x) - job.first_blocks[tensor]} * kWords + threadIdx.x;
  const int64_t left = job.starts[tensor + 1] - job.starts[tensor] - first;
  const uint32_t* const live = job.tensors[tensor] + first;
  uint32_t* const packed = job.packed + job.starts[tensor] + first;
  uint32_t words[kAhead] = {}, changed_bits = 0;
#pragma unroll
  for (int i = 0; i < kAhead; ++i) {
    if (i * kThreads < left) words[i] = live[i * kThreads];
  }
  if (job.differs) {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (i * kThreads < left) changed_bits |= words[i] ^ packed[i * kThreads];
    }
    if (changed_bits) *job.differs = true;
    return;
  }
#pragma unroll
  for (int i = 0; i < kAhead; ++i) {
    if (i * kThreads < left) packed[i * kThreads] = words[i];
  }
}

}  // namespace packing

Status pack(const PackParams& params, Stream stream) {
  const TensorLists& table = params.tensors;
  Job job = {params.packed, params.differs};
  for (int entry = 0; entry < table.entries();) {
    job.starts[0] = job.starts[job.count];
    for (job.count = 0; entry < table.entries() && job.count < kTensors; ++entry, ++job.count) {
      const int i = job.count;
      const int64_t size = table.words[table.size_at(entry)], blocks = job.first_blocks[i] + ceil_div(size, kWords);
      if (blocks > INT32_MAX) return kTooLarge;
      job.tensors[i] = reinterpret_cast<const uint32_t*>(table.words[table.tensor_at(entry, 0)]);
      job.starts[i + 1] = job.starts[i] + size, job.first_blocks[i + 1] = static_cast<int>(blocks);
    }
    const int blocks = job.first_blocks[job.count];
    if (const Status status = blocks ? launch(pack_kernel, blocks, kThreads, 0, stream, job) : nullptr) return status;
  }
  return nullptr;
}

}  // namespace fusedops
