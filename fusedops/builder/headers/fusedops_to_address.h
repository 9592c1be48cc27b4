// libstdc++'s shared_ptr calls __to_address without its namespace. For a pointer to one of Thrust's or libcu++'s types,
// that also finds libcu++'s function of the same name. This is forced into a file that has failed for that reason.
#pragma once

#include <iterator>

namespace std {
template <class Pointer>
constexpr auto __fusedops_to_address(const Pointer& pointer) noexcept {
  return std::__to_address(pointer);
}
}  // namespace std

#define __to_address __fusedops_to_address
#include <memory>
#undef __to_address
