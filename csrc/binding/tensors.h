// What the binding knows of torch's tensors, with none of torch's headers.
//
// A plain tensor is a Tensor or Parameter itself, not a subclass, whose values lie in its storage as its strides say.
#pragma once

#include <Python.h>
#include <stdint.h>
#include <string.h>

namespace fusedops {

// Owns a reference, which is null after a failure.
struct Result {
  PyObject* const object;

  explicit Result(PyObject* owned) : object(owned) {}
  Result(const Result&) = delete;
  ~Result() { Py_DecRef(object); }

  int64_t integer() const { return object ? PyLong_AsLongLong(object) : -1; }
};

// A new reference, or null for null.
inline PyObject* owned(PyObject* borrowed) {
  Py_IncRef(borrowed);
  return borrowed;
}

// Of a list or a tuple, and otherwise 0.
inline Py_ssize_t length_of(PyObject* sequence) {
  return PyList_Check(sequence) ? PyList_Size(sequence) : PyTuple_Check(sequence) ? PyTuple_Size(sequence) : 0;
}

// Borrowed, or null past the end.
inline PyObject* item_of(PyObject* sequence, Py_ssize_t index) {
  if (index >= length_of(sequence)) return nullptr;
  return PyList_Check(sequence) ? PyList_GetItem(sequence, index) : PyTuple_GetItem(sequence, index);
}

constexpr int kMaxRank = 8;

// The binding numbers dtypes as DType does, and then uint8, for saved signs.
constexpr int kUInt8 = 4, kDTypes = 5;
constexpr int64_t kElementBytes[kDTypes] = {2, 2, 4, 8, 1};

struct Description {
  int64_t address, device, dtype, rank, sizes[kMaxRank], strides[kMaxRank];  // The device is -1 unless it is a GPU.

  int64_t count() const {
    int64_t product = 1;
    for (int axis = 0; axis < rank; ++axis) product *= sizes[axis];
    return product;
  }

  // One past the last byte of a tensor that is not empty.
  int64_t end() const {
    int64_t last = 0;
    for (int axis = 0; axis < rank; ++axis) last += (sizes[axis] - 1) * strides[axis];
    return address + (last + 1) * kElementBytes[dtype];
  }

  bool is_contiguous() const {
    int64_t expected = 1;
    for (int64_t axis = rank - 1; axis >= 0; expected *= sizes[axis--]) {
      if (sizes[axis] != 1 && strides[axis] != expected) return count() == 0;
    }
    return true;
  }

  // Whether some order of the axes is contiguous.
  bool is_dense() const {
    for (int64_t expected = 1; expected != count();) {
      int axis = 0;
      while (axis < rank && (sizes[axis] < 2 || strides[axis] != expected)) ++axis;
      if (axis == rank) return false;
      expected *= sizes[axis];
    }
    return true;
  }

  bool is_laid_out_as(const Description& other) const {
    const size_t bytes = rank * sizeof(int64_t);
    return rank == other.rank && !memcmp(sizes, other.sizes, bytes) && !memcmp(strides, other.strides, bytes);
  }
};

bool intern_names();

// -1 for any object but those dtypes.
int dtype_number(PyObject* dtype);

// False, with no error set, unless the tensor is plain. If `may_flatten`, a contiguous one may be given one axis.
bool describe(PyObject* tensor, bool may_flatten, Description& out);

// As `describe`, but only through DLPack's table, and with no look at the storage.
bool describe_if_quick(PyObject* tensor, Description& out);

bool is_tensor(PyObject* object);

bool has_address(PyObject* object);

// Null for None. Sets a Python error for a tensor whose memory has been freed.
void* address_of(PyObject* tensor);

// f(Tensor, Parameter, the dtypes in the order of DType, Tensor.is_neg or None, Tensor.untyped_storage or None,
//   DLPack's table or None)
// Until this is called, no tensor is plain.
PyObject* describe_torch(PyObject*, PyObject* arguments);

// f(lists of tensors) -> (the words of their TensorLists, the blocks that they need, whether memory is shared);
// or None, unless the engine can take them just as they are. Memory counts as shared if two entries have a tensor at
// the same address, or if two tensors of one entry overlap without being the same.
PyObject* tabulate(PyObject*, PyObject* lists);

}  // namespace fusedops
