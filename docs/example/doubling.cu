// y = 2 * x, for a float32 tensor on a GPU.
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/extension.h>

__global__ void twice_kernel(float* y, int64_t count) {
  const int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < count) y[i] *= 2;
}

torch::Tensor twice(const torch::Tensor& x) {
  TORCH_CHECK(x.is_cuda() && x.scalar_type() == torch::kFloat, "x must be a float32 tensor on a GPU");
  const c10::cuda::CUDAGuard guard(x.device());
  const auto y = x.clone(torch::MemoryFormat::Contiguous);
  twice_kernel<<<y.numel() / 256 + 1, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(y.data_ptr<float>(), y.numel());
  return y;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("twice", &twice); }
