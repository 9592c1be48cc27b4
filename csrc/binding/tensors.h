// What the binding knows of torch's tensors, with none of torch's headers.
//
// A plain tensor is a Tensor or Parameter itself, not a subclass, whose values lie in memory as its strides say.
#pragma once

#include <Python.h>

namespace fusedops {

bool intern_names();

bool has_address(PyObject* object);

// Null for None. Sets a Python error for a tensor whose memory has been freed.
void* address_of(PyObject* tensor);

// f(Tensor, Parameter, the dtypes in the order of DType, Tensor.is_neg or None, DLPack's table or None)
// Until this is called, no tensor is plain.
PyObject* describe_torch(PyObject*, PyObject* arguments);

// f(tuple) -> bytes that stand for all of it but its tensors' values and addresses, apart from which addresses are odd
// and which are equal; or None, unless it holds only numbers, None, dtypes, plain tensors and tuples of those.
PyObject* signature(PyObject*, PyObject* arguments);

// f(lists of tensors) -> (the words of their TensorLists, the blocks that they need); or None, unless the engine can
// take them just as they are.
PyObject* tabulate(PyObject*, PyObject* lists);

}  // namespace fusedops
