// Within a namespace, or after a using-directive, a bare name may be that of any header.
#include <torch/script.h>
#include <torch/torch.h>

namespace at::native {
Tensor inner_first(const Tensor& x) { return (relu)(x); }
}  // namespace at::native

namespace torch {
Tensor hides_at() { return ones({2}); }
namespace nn::functional {
Tensor own_function(const Tensor& x) { return (gelu)(x); }
}  // namespace nn::functional
}  // namespace torch

using namespace torch::autograd;
using namespace torch::indexing;

struct Twice : Function<Twice> {
  static Variable forward(AutogradContext*, Variable x) { return 2 * x; }
  static variable_list backward(AutogradContext*, variable_list given) { return {2 * given[0].index({Slice()})}; }
};
Variable twice(Variable x) { return Twice::apply(x); }
TORCH_LIBRARY(trap, library) { library.def("twice", twice); }
