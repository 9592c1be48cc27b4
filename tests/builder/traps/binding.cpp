// Without one of pybind11's casters this compiles all the same, and takes the type for a class that is not bound.
#include <torch/extension.h>

std::tuple<at::Tensor, std::vector<at::Tensor>> split(const at::Tensor& x, c10::optional<at::Tensor> y) {
  return {x, {*y}};
}
at::Device describe(at::IntArrayRef, at::Scalar, at::MemoryFormat, std::map<std::string, float>) { return at::kCPU; }
void refuse() { throw torch::TypeError("no"); }

PYBIND11_MODULE(trap, module) {
  module.def("split", &split);
  module.def("describe", &describe);
  module.def("refuse", torch::wrap_pybind_function(refuse));
}
