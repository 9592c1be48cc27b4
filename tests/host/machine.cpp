// The stand-in's scheduler and memory guard.
//
// The kernels are compiled so that every load and store first calls one of the hooks at the end of this file. An access
// passes only if it is aligned and lies within a tensor of the call, the block's shared memory, or the thread's stack.
#undef _FORTIFY_SOURCE  // Its longjmp refuses to change stacks.
#include "machine.h"

#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <vector>

#include "platform/device.h"

// The bounds of this library, where constants live.
extern "C" __attribute__((visibility("hidden"))) char __ehdr_start, _end;

namespace host {

Index threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr int kMaxThreads = 1024, kLanes = 32;
constexpr size_t kStackBytes = 64 * 1024, kMaxShared = 48 * 1024;

struct Range {
  uintptr_t begin, end;
  bool holds(uintptr_t address, size_t bytes) const { return address >= begin && address + bytes <= end; }
};

Range range_of(const void* begin, size_t bytes) {
  return {reinterpret_cast<uintptr_t>(begin), reinterpret_cast<uintptr_t>(begin) + bytes};
}

enum class State { kReady, kAtBarrier, kAtExchange, kDone };

struct Fiber {
  jmp_buf resume;
  char* stack;
  State state;
  int exchanges;
};

Fiber fibers[kMaxThreads];
Fiber* running;
jmp_buf scheduler;
void (*kernel_body)(const void*);
const void* kernel_data;
Range parameters, shared;
std::vector<Range> tensors;
// Two sets, used in turn: a fast lane may arrive at the next exchange while a slow one still reads this one.
alignas(16) char slots[kMaxThreads / kLanes][2][kLanes * kSlotBytes];
char fault[200];

void suspend(State state) {
  running->state = state;
  if (!_setjmp(running->resume)) _longjmp(scheduler, 1);
}

void fiber_main() {
  suspend(State::kDone);
  for (;;) {
    kernel_body(kernel_data);
    suspend(State::kDone);
  }
}

// ucontext is used only to get onto a new stack: it makes a system call at every switch, and _longjmp does not.
void start(Fiber& fiber) {
  if (!fiber.stack) fiber.stack = static_cast<char*>(malloc(kStackBytes));
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack, 0, kStackBytes};
  makecontext(&context, fiber_main, 0);
  running = &fiber;
  if (!_setjmp(scheduler)) setcontext(&context);
  running = nullptr;
}

void resume(int thread) {
  threadIdx.x = thread;
  running = &fibers[thread];
  if (!_setjmp(scheduler)) _longjmp(running->resume, 1);
  running = nullptr;
}

int count(int first, int threads, State state) {
  int total = 0;
  for (int i = first; i < first + threads; ++i) total += fibers[i].state == state;
  return total;
}

void release(int first, int threads, State state) {
  for (int i = first; i < first + threads; ++i) {
    if (fibers[i].state == state) fibers[i].state = State::kReady;
  }
}

// Each warp runs as far as it can before the next starts, and odd blocks run backwards. So a missing barrier reads
// memory that is still poisoned or already overwritten, whichever way the dependence points.
void run_block(int threads, bool backwards) {
  for (int i = 0; i < threads; ++i) fibers[i].state = State::kReady, fibers[i].exchanges = 0;
  do {
    release(0, threads, State::kAtBarrier);
    for (int warp = 0; warp < threads; warp += kLanes) {
      const int first = backwards ? threads - kLanes - warp : warp;
      for (int waiting = kLanes; waiting == kLanes;) {
        release(first, kLanes, State::kAtExchange);
        for (int lane = 0; lane < kLanes && !*fault; ++lane) {
          const int thread = first + (backwards ? kLanes - 1 - lane : lane);
          if (fibers[thread].state == State::kReady) resume(thread);
        }
        if (*fault) return;
        waiting = count(first, kLanes, State::kAtExchange);
        if (waiting % kLanes) snprintf(fault, sizeof fault, "only %d lanes reached a warp exchange", waiting);
      }
    }
  } while (!*fault && count(0, threads, State::kAtBarrier));
}

[[noreturn]] void fail(const char* what, uintptr_t address, size_t bytes) {
  snprintf(fault, sizeof fault, "%s of %zu bytes at %#zx by thread %u of block %u", what, bytes, address, threadIdx.x,
           blockIdx.x);
  _longjmp(scheduler, 1);
}

inline void check(uintptr_t address, size_t bytes, const char* what) {
  if (!running || range_of(running->stack, kStackBytes).holds(address, bytes) || shared.holds(address, bytes) ||
      parameters.holds(address, bytes) || range_of(&__ehdr_start, &_end - &__ehdr_start).holds(address, bytes)) {
    return;
  }
  for (const Range& tensor : tensors) {
    if (tensor.holds(address, bytes)) return;
  }
  fail(what, address, bytes);
}

}  // namespace

const char* run_grid(void (*body)(const void*), const void* data, size_t data_bytes, int64_t blocks, int threads,
                     size_t shared_bytes) {
  if (blocks < 1 || blocks > INT32_MAX || threads < kLanes || threads > kMaxThreads || threads % kLanes ||
      shared_bytes > kMaxShared) {
    return "invalid launch configuration";
  }
  static char* const storage = static_cast<char*>(aligned_alloc(16, kMaxShared));
  static int started = 0;
  while (started < threads) start(fibers[started++]);
  kernel_body = body;
  kernel_data = data;
  parameters = range_of(data, data_bytes);
  shared = range_of(storage, shared_bytes);
  blockDim.x = threads;
  gridDim.x = static_cast<unsigned>(blocks);
  *fault = 0;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x && !*fault; ++blockIdx.x) {
    memset(storage, 0xff, shared_bytes);  // NaN in every float type.
    run_block(threads, blockIdx.x % 2);
  }
  if (*fault) started = 0;  // The fibers were abandoned inside the kernel.
  return *fault ? fault : nullptr;
}

char* shared_memory() { return reinterpret_cast<char*>(shared.begin); }

void block_barrier() { suspend(State::kAtBarrier); }

const char* exchange(const void* value, size_t bytes) {
  char* const set = slots[threadIdx.x / kLanes][running->exchanges++ % 2];
  if (bytes) memcpy(set + threadIdx.x % kLanes * kSlotBytes, value, bytes);
  suspend(State::kAtExchange);
  return set;
}

// Called from Python before each launch, with pairs of first and one-past-last addresses.
extern "C" void allow_tensors(const Range* ranges, int count) { tensors.assign(ranges, ranges + count); }

#define ACCESS_HOOKS(bytes)                                                                              \
  extern "C" void __asan_load##bytes##_noabort(uintptr_t at) { check(at, bytes, "out-of-bounds read"); } \
  extern "C" void __asan_store##bytes##_noabort(uintptr_t at) { check(at, bytes, "out-of-bounds write"); }
ACCESS_HOOKS(1)
ACCESS_HOOKS(2)
ACCESS_HOOKS(4)
ACCESS_HOOKS(8)
ACCESS_HOOKS(16)
extern "C" void __asan_loadN_noabort(uintptr_t at, size_t bytes) { check(at, bytes, "out-of-bounds read"); }
extern "C" void __asan_storeN_noabort(uintptr_t at, size_t bytes) { check(at, bytes, "out-of-bounds write"); }
extern "C" void __asan_handle_no_return() {}
extern "C" void __asan_before_dynamic_init(const char*) {}
extern "C" void __asan_after_dynamic_init() {}
extern "C" void __ubsan_handle_type_mismatch_v1(void*, uintptr_t at) {
  if (running) fail("misaligned access", at, 0);
}

}  // namespace host

namespace fusedops {

Status use_device(int) { return nullptr; }
Status probe_device(int&) { return nullptr; }
int driver_version() { return 0; }

}  // namespace fusedops
