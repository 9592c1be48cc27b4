// Each function would still compile, with another meaning, if the wrong header were left out.
#include <torch/extension.h>

double from_a_standard_header(double x, long y, float z) { return abs(x) + abs(y) + pow(z, z) + sqrt(z); }

// at::zeros would ignore requires_grad, and at::cuda has a function of this name too.
at::Tensor hidden_factory() { return torch::zeros({2}, torch::requires_grad()); }
int hidden_namespace() { return torch::cuda::device_count(); }

template <class T>
int relu(const T&) {
  return 1;
}
template <class T>
int sigmoid_(T&&) {
  return 1;
}
template <class... T>
int tanh_out(T&&...) {
  return 1;
}
template <class... T>
int __iand__(T&&...) {
  return 1;
}
void by_argument(const at::Tensor& x, at::Tensor& y) {
  relu(x);
  sigmoid_(y);
  tanh_out(y, x);
  __iand__(y, x);
}

#define PASTE(a, b) a##b
template <class T>
int PASTE(soft, plus)(const T&) {
  return 1;
}
void pasted(const at::Tensor& x) { PASTE(soft, plus)(x); }

template <class T>
int NAMED_BY_A_FLAG(const T&) {
  return 1;
}
void from_a_flag(const at::Tensor& x) { NAMED_BY_A_FLAG(x); }

template <class T>
auto has_mish(const T& x, int) -> decltype(mish(x), 1) {
  return 1;
}
template <class T>
double has_mish(const T&, long) {
  return 0;
}
double detected(const at::Tensor& x) { return has_mish(x, 0); }

int special_overload(const at::Tensor& x) { return at::var(x, 0).numel(); }
at::Tensor operators(const at::Tensor& x) { return (1 - x) * x / 2 > x; }
std::string printed(const std::vector<int64_t>& sizes, const at::Tensor& x) { return c10::str(sizes, x, x.options()); }
at::Tensor unnamed_types(const at::Tensor& x) { return at::cat({x.index({0, x}), x}); }

int macros() {
  int found = sizeof(off_t);
#if TORCH_VERSION_MAJOR >= 2
  found += 100 * TORCH_VERSION_MINOR;
#endif
#if defined(PY_VERSION_HEX) && defined(M_PI) && defined(PRId64)
  found += 10;
#endif
  return found;
}
