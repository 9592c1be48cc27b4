// A stand-in for the CUDA launch model. Blocks run one after another; a block's threads are fibers that run until they
// reach a barrier or a warp exchange.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace host {

struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx, blockDim, gridDim;

// Returns null, or what the first faulty thread did. `data` is the only host memory that the threads may read.
const char* run_grid(void (*body)(const void*), const void* data, size_t data_bytes, int64_t blocks, int threads,
                     size_t shared_bytes);

char* shared_memory();

void block_barrier();

// Waits for the whole warp, and returns what each lane passed, kSlotBytes apart. Valid until the next exchange.
constexpr size_t kSlotBytes = 64;
const char* exchange(const void* value, size_t bytes);

}  // namespace host
