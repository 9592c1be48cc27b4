// Copies many tensors end to end into one buffer, or finds whether any of their bits differs from such a copy.
#pragma once

#include "multi_tensor/multi_tensor.h"

namespace fusedops {

struct PackParams {
  uint32_t* packed;
  bool* differs;        // If not null, `packed` is only read, and a difference sets this to true.
  TensorLists tensors;  // One list of contiguous tensors, whose elements have 4 bytes.
};

Status pack(const PackParams& params, Stream stream);

}  // namespace fusedops
