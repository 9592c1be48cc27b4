#include "binding/tapes.h"

#include "binding/tensors.h"

namespace fusedops {
namespace {

Py_ssize_t number_at(PyObject* tuple, Py_ssize_t index) { return PyLong_AsSsize_t(PyTuple_GetItem(tuple, index)); }

// The methods return null or false with a Python error set.
struct Step {
  PyObject *function, *constants, *options, *reads, *writes, *frees, *launcher;

  bool unpack(PyObject* tuple) {
    return PyArg_UnpackTuple(tuple, "step", 7, 7, &function, &constants, &options, &reads, &writes, &frees, &launcher);
  }

  PyObject* arguments_from(PyObject* values) const {
    const Py_ssize_t count = PyTuple_Size(constants);
    const Result arguments(PyTuple_New(count));
    if (!arguments.object) return nullptr;
    for (Py_ssize_t i = 0; i < count; ++i) PyTuple_SetItem(arguments.object, i, owned(PyTuple_GetItem(constants, i)));
    for (Py_ssize_t i = 0, end = PyTuple_Size(reads); i < end; i += 2) {
      PyObject* const value = PyList_GetItem(values, number_at(reads, i + 1));
      if (!value || PyTuple_SetItem(arguments.object, number_at(reads, i), owned(value))) return nullptr;
    }
    return owned(arguments.object);
  }

  PyObject* call(PyObject* values, PyObject* at_launch) const {
    const Result arguments(arguments_from(values));
    if (!arguments.object) return nullptr;
    if (launcher == Py_None) return PyObject_Call(function, arguments.object, options == Py_None ? nullptr : options);
    if (at_launch != Py_None &&
        !Result(PyObject_CallFunctionObjArgs(at_launch, launcher, arguments.object, nullptr)).object)
      return nullptr;
    const Result failure(PyObject_Call(function, arguments.object, nullptr));
    if (!failure.object || failure.object == Py_None) return owned(failure.object);
    return PyErr_Format(PyExc_RuntimeError, "fusedops.%S failed: %S", launcher, failure.object);
  }

  bool store(PyObject* result, PyObject* values) const {
    for (Py_ssize_t i = 0, end = PyTuple_Size(writes); i < end; i += 2) {
      const Py_ssize_t place = number_at(writes, i);
      PyObject* const value = place < 0 ? owned(result) : PySequence_GetItem(result, place);
      if (!value || PyList_SetItem(values, number_at(writes, i + 1), value)) return false;
    }
    for (Py_ssize_t i = 0, end = PyTuple_Size(frees); i < end; ++i) {
      if (PyList_SetItem(values, number_at(frees, i), owned(Py_None))) return false;
    }
    return true;
  }
};

}  // namespace

PyObject* run_steps(PyObject*, PyObject* arguments) {
  PyObject *steps, *values, *at_launch;
  if (!PyArg_UnpackTuple(arguments, "run_steps", 3, 3, &steps, &values, &at_launch)) return nullptr;
  for (Py_ssize_t i = 0, last = PyTuple_Size(steps) - 1;; ++i) {
    Step step;
    PyObject* const packed = PyTuple_GetItem(steps, i);
    if (!packed || !step.unpack(packed)) return nullptr;
    const Result result(step.call(values, at_launch));
    if (!result.object || !step.store(result.object, values)) return nullptr;
    if (i == last) return owned(result.object);
  }
}

}  // namespace fusedops
