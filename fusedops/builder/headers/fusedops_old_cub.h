// The functors and iterators that CUDA 13's CUB dropped. It is forced into a file that has failed for want of one.
#pragma once

#include <thrust/iterator/constant_iterator.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>

#include <cuda/std/functional>
#include <cuda/std/type_traits>

#ifndef CUB_MAX
#define CUB_MAX(a, b) (((b) > (a)) ? (b) : (a))
#define CUB_MIN(a, b) (((b) < (a)) ? (b) : (a))
#endif

// With a using-directive, a project's own replacements come first.
namespace fusedops_old_cub {

using Equality = ::cuda::std::equal_to<>;
using Inequality = ::cuda::std::not_equal_to<>;
using Sum = ::cuda::std::plus<>;
using Difference = ::cuda::std::minus<>;
using Division = ::cuda::std::divides<>;

struct Max {
  template <class A, class B>
  __host__ __device__ auto operator()(const A& a, const B& b) const -> ::cuda::std::common_type_t<A, B> {
    return CUB_MAX(a, b);
  }
};

struct Min {
  template <class A, class B>
  __host__ __device__ auto operator()(const A& a, const B& b) const -> ::cuda::std::common_type_t<A, B> {
    return CUB_MIN(a, b);
  }
};

template <class Value, class Offset = ptrdiff_t>
using ConstantInputIterator = thrust::constant_iterator<Value, Offset>;

template <class Value, class Offset = ptrdiff_t>
using CountingInputIterator = thrust::counting_iterator<Value, thrust::use_default, thrust::use_default, Offset>;

template <class Value, class Function, class Iterator, class Offset = ptrdiff_t>
using TransformInputIterator = thrust::transform_iterator<Function, Iterator, Value, Value>;

__device__ inline unsigned LaneId() {
  unsigned lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

}  // namespace fusedops_old_cub

namespace cub {
using namespace fusedops_old_cub;
}
