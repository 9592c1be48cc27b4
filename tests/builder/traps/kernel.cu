// The overloads that device code gets depend on the headers too.
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/extension.h>

#include <ATen/cuda/Atomic.cuh>

template <class T>
__global__ void accumulate(torch::PackedTensorAccessor32<T, 1> x, double scale, long shift) {
  T value = x[threadIdx.x];
  gpuAtomicAdd(&x[0], static_cast<T>(abs(scale) * sqrt(value) + abs(shift) + min(scale, 1.0) + M_PI));
  assert(value < T(10));
}

torch::Tensor launch(torch::Tensor x) {
  const at::cuda::OptionalCUDAGuard guard(device_of(x));
  torch::Tensor y = torch::empty_like(x);
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(x.scalar_type(), "launch", [&] {
    accumulate<<<1, 32, 0, at::cuda::getCurrentCUDAStream()>>>(y.packed_accessor32<scalar_t, 1>(), -0.5, -1);
  });
  return y;
}
