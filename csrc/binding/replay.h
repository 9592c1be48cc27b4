// Launching again from a recorded parameter struct. fusedops/ops/replay.py decides which calls may be repeated.
#pragma once

#include <Python.h>

#include "common/types.h"

namespace fusedops {

// A launcher and its parameters, where `patches` say which tensor's address goes to which byte.
struct Recording {
  static constexpr int kMaxPatches = 16;
  Status (*run)(const void* params, Stream stream);
  int device, patch_count;
  struct {
    size_t offset;
    int64_t tensor;  // Counts the call's tensor arguments, then those that the plan allocates.
  } patches[kMaxPatches];
  alignas(8) char params[448];
};

// Makes the device current and launches, with Python's lock released.
Status run_released(Status (*run)(const void*, Stream), const void* params, int device, int64_t stream);

// f(plans, arguments, current_device, raw_stream) -> the call's results if `plans` has its signature; otherwise that
// signature, as bytes; or None if the call cannot be repeated. A plan is None, or a tuple of: the bytes of a Recording;
// functions that each allocate a tensor, given the first argument; and the results, with `...` for each such tensor,
// or None if the first is the only result.
//
// A signature stands for all of the arguments but their tensors' values and addresses, apart from which addresses are
// odd and which are equal. Only numbers, None, dtypes, plain tensors and sequences of the first three have one.
PyObject* repeat(PyObject*, PyObject* arguments);

}  // namespace fusedops
