// Runs the steps of a tape. fusedops/ops/tapes.py records them.
#pragma once

#include <Python.h>

namespace fusedops {

// f(steps, values, at_launch) -> the last step's result. `values` is a list, whose places are called slots.
//
// `steps` is a tuple of tuples, each with:
// - a function, a tuple of its arguments, and a dict of its options or None;
// - `reads`, a flat tuple of pairs: the index of an argument, and the slot that fills it in;
// - `writes`, likewise: an index in the result, or -1 for all of it, and the slot that gets it;
// - `frees`, a tuple of the slots that are then emptied;
// - the function's name if it is one of the binding's launchers, and otherwise None.
//
// Unless it is None, `at_launch(name, arguments)` is called before each launcher.
PyObject* run_steps(PyObject*, PyObject* arguments);

}  // namespace fusedops
