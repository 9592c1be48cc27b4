// Walks a call's arguments and its network. The GPU waits for this before every replay, and the same walk in Python
// takes a millisecond for 400 modules.
#pragma once

#include <Python.h>

namespace fusedops {

// f(arguments, a module or None, the names of hooks, frozen, described) -> (structure, numbers, tensors, kinds); or
// None if a module within that one has an attribute with one of the names, other than an empty dict.
//
// - `structure` is a tuple of the classes, names and lengths, and of each tensor's dtype, device, shape and strides.
//   `described(tensor)` gives those for a tensor that the binding cannot read.
// - `numbers` is a tuple of the other arguments and public attributes. `frozen(value)` stands for any that may change.
// - `tensors` lists those among the arguments, and then each module's: its attributes, parameters and buffers.
// - `kinds` lists the class of each module. A module comes before its children, and a shared one is repeated.
PyObject* describe_call(PyObject*, PyObject* arguments);

}  // namespace fusedops
