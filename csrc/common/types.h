// The vocabulary that launchers share with the binding. Plain C++: no CUDA or Python header is needed to read it.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace fusedops {

// The numbers are part of the boundary: DTYPES in fusedops/_native.py has the same ones.
enum class DType : int { kFloat16 = 0, kBFloat16 = 1, kFloat32 = 2, kFloat64 = 3 };

// Null on success, otherwise a message with static lifetime.
using Status = const char*;

constexpr Status kTooLarge = "the tensor is too large for one launch; split it along its first axis";

// A cudaStream_t of the calling thread's current device.
using Stream = void*;

// Sizes or strides of an [N, C, H, W] tensor, in elements. Strides are never negative.
struct Dims {
  int64_t n, c, h, w;
};

struct Image {
  void* data;
  Dims size, stride;
};

inline bool is_channels_last(const Image& image) { return image.stride.c == 1 && image.stride.w > 1; }

struct Filter {
  const void* data;  // Null stands for a single 1.
  bool is_float32;   // Otherwise it has the image's dtype.
  // A separable filter is `width` taps, `stride_x` apart, that apply along both axes; `height` equals `width`.
  bool separable;
  int height, width;
  int64_t stride_y, stride_x;
};

}  // namespace fusedops
