#include "binding/calls.h"

#include "binding/tensors.h"

namespace fusedops {
namespace {

constexpr int kMaxDepth = 64;  // A module may contain itself.

bool is_scalar(PyObject* value) {
  return PyLong_CheckExact(value) || PyFloat_CheckExact(value) || PyBool_Check(value) || value == Py_None ||
         PyUnicode_CheckExact(value);
}

bool is_constant(PyObject* value) {
  if (!PyTuple_CheckExact(value)) return is_scalar(value);
  for (Py_ssize_t i = 0; i < PyTuple_Size(value); ++i) {
    if (!is_scalar(PyTuple_GetItem(value, i))) return false;
  }
  return true;
}

PyObject* type_of(PyObject* value) { return reinterpret_cast<PyObject*>(Py_TYPE(value)); }
bool append(const Result& list, PyObject* item) { return item && !PyList_Append(list.object, item); }
bool append(const Result& list, const Result& item) { return append(list, item.object); }

// A visit may run Python, and another thread may then remove the item from its container.
Result held(PyObject* borrowed) { return Result(owned(borrowed)); }

bool is_private(PyObject* name) {
  return PyUnicode_Check(name) && PyUnicode_GetLength(name) && PyUnicode_ReadChar(name, 0) == '_';
}

// Calls visit(key, value) in the mapping's order, until that fails. Most of a module's attributes are private, and even
// holding one would fetch it from memory.
template <class Visit>
bool for_each(PyObject* mapping, bool skips_private, Visit visit) {
  if (PyDict_CheckExact(mapping) || (PyDict_Check(mapping) && !PyDict_Size(mapping))) {
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(mapping, &position, &key, &value);) {
      if (skips_private && is_private(key)) continue;
      if (!visit(held(key).object, held(value).object)) return false;
    }
    return true;
  }
  const Result items(PyMapping_Items(mapping));  // An OrderedDict has an order of its own.
  for (Py_ssize_t i = 0; items.object && i < PyList_Size(items.object); ++i) {
    PyObject *key, *value;
    if (!PyArg_UnpackTuple(PyList_GetItem(items.object, i), "item", 2, 2, &key, &value)) return false;
    if (!(skips_private && is_private(key)) && !visit(key, value)) return false;
  }
  return items.object;
}

// Without the address and the unused axes, since each call's bytes are hashed.
PyObject* encoded(const Description& tensor) {
  int64_t words[1 + 2 * kMaxRank] = {tensor.device * kDTypes + tensor.dtype};
  for (int axis = 0; axis < tensor.rank; ++axis)
    words[1 + 2 * axis] = tensor.sizes[axis], words[2 + 2 * axis] = tensor.strides[axis];
  return PyBytes_FromStringAndSize(reinterpret_cast<char*>(words), (1 + 2 * tensor.rank) * sizeof(int64_t));
}

// Each method returns false with a Python error set, or with none if it has found a hook.
struct Walk {
  PyObject *hooks, *frozen, *described;
  const Result structure{PyList_New(0)}, numbers{PyList_New(0)}, tensors{PyList_New(0)}, kinds{PyList_New(0)};
  // Not static, since guarding their initialisation would need a C++ run-time library.
  const Result dict{PyUnicode_InternFromString("__dict__")}, children{PyUnicode_InternFromString("_modules")};
  const Result parameters{PyUnicode_InternFromString("_parameters")}, buffers{PyUnicode_InternFromString("_buffers")};

  bool add_tensor(PyObject* tensor) {
    Description layout = {};
    const bool is_read = describe_if_quick(tensor, layout);
    const Result entry(is_read ? encoded(layout) : PyObject_CallFunctionObjArgs(described, tensor, nullptr));
    return append(structure, entry) && append(structure, type_of(tensor)) && append(tensors, tensor);
  }

  bool add_value(PyObject* value) {
    if (is_constant(value)) return append(numbers, value);
    if (is_tensor(value)) return add_tensor(value);
    return append(numbers, Result(PyObject_CallFunctionObjArgs(frozen, value, nullptr)));
  }

  // What follows cannot then be taken for one more item.
  bool end_items() { return append(structure, Py_Ellipsis); }

  template <class Add>
  bool add_named(PyObject* mapping, Add add, bool skips_private = false) {
    const auto add_item = [&](PyObject* name, PyObject* value) { return append(structure, name) && add(value); };
    return for_each(mapping, skips_private, add_item) && end_items();
  }

  bool add_argument(PyObject* value, int depth) {
    if (!may_descend(depth) || !append(structure, type_of(value))) return false;
    if (PyDict_CheckExact(value))
      return add_named(value, [&](PyObject* item) { return add_argument(item, depth + 1); });
    if (!PyTuple_CheckExact(value) && !PyList_CheckExact(value)) return add_value(value);
    for (Py_ssize_t i = 0; i < length_of(value); ++i) {
      if (!add_argument(held(item_of(value, i)).object, depth + 1)) return false;
    }
    return end_items();
  }

  bool add_module(PyObject* module, int depth) {
    if (!may_descend(depth) || !append(structure, type_of(module))) return false;
    if (module == Py_None) return true;
    const Result state(PyObject_GetAttr(module, dict.object));
    if (!state.object || (depth > 0 && has_hook(state.object)) || !append(kinds, type_of(module))) return false;
    const auto add_table = [&](const Result& name, auto add) {
      const Result table(PyObject_GetItem(state.object, name.object));
      return table.object && add_named(table.object, add);
    };
    const auto add_one = [&](PyObject* value) { return add_value(value); };
    return add_named(state.object, add_one, true) && add_table(parameters, add_one) && add_table(buffers, add_one) &&
           add_table(children, [&](PyObject* child) { return add_module(child, depth + 1); });
  }

  bool has_hook(PyObject* state) const {
    for (Py_ssize_t i = 0; i < length_of(hooks); ++i) {
      PyObject* const found = PyDict_GetItem(state, item_of(hooks, i));
      if (found && (!PyDict_Check(found) || PyDict_Size(found))) return true;
    }
    return false;
  }

  static bool may_descend(int depth) {
    if (depth > kMaxDepth) PyErr_SetString(PyExc_RecursionError, "it is nested too deeply");
    return depth <= kMaxDepth;
  }
};

}  // namespace

PyObject* describe_call(PyObject*, PyObject* arguments) {
  PyObject *given, *module, *hooks, *frozen, *described;
  if (!PyArg_UnpackTuple(arguments, "describe_call", 5, 5, &given, &module, &hooks, &frozen, &described))
    return nullptr;
  Walk walk = {hooks, frozen, described};
  if (PyErr_Occurred()) return nullptr;
  if (!walk.add_argument(given, 0) || !walk.add_module(module, 0))
    return PyErr_Occurred() ? nullptr : Py_BuildValue("");
  return Py_BuildValue("NNOO", PyList_AsTuple(walk.structure.object), PyList_AsTuple(walk.numbers.object),
                       walk.tensors.object, walk.kinds.object);
}

}  // namespace fusedops
