// Forced into every C++ and CUDA file of an extension. It restores what later compilers and later torch took away, and
// includes none of torch's headers, which take a minute to compile.
#pragma once
#ifdef __cplusplus

#ifndef FUSEDOPS_NO_STD_HEADERS
// Standard headers that others used to bring in.
#include <cassert>
#include <cfloat>
#include <climits>
#include <cstdint>
#include <cstdio>
#include <limits>
#include <stdexcept>
#endif

#ifndef FUSEDOPS_NO_OLD_MACROS
#define AT_CHECK TORCH_CHECK
#define CHECK_EQ TORCH_CHECK_EQ
#define CHECK_NE TORCH_CHECK_NE
#define CHECK_LE TORCH_CHECK_LE
#define CHECK_LT TORCH_CHECK_LT
#define CHECK_GE TORCH_CHECK_GE
#define CHECK_GT TORCH_CHECK_GT
#endif

#if !defined(FUSEDOPS_NO_DISPATCH) && __cplusplus >= 201103L
// AT_DISPATCH_*(x.type(), ...) passes its first argument to this function.
namespace detail {
template <class Type>
inline auto scalar_type(const Type& type) -> decltype(type.scalarType()) {
  return type.scalarType();
}
}  // namespace detail
#endif

#if !defined(FUSEDOPS_NO_THRUST_FUNCTORS) && defined(__CUDACC_VER_MAJOR__) && __CUDACC_VER_MAJOR__ >= 13
// Thrust has dropped its functors' base classes. With a using-directive, a project's own replacements come first.
namespace fusedops_old_thrust {
template <class Argument, class Result>
struct unary_function {
  using argument_type = Argument;
  using result_type = Result;
};
template <class First, class Second, class Result>
struct binary_function {
  using first_argument_type = First;
  using second_argument_type = Second;
  using result_type = Result;
};
}  // namespace fusedops_old_thrust
namespace thrust {
using namespace fusedops_old_thrust;
}
#endif

#endif
