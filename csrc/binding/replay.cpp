#include "binding/replay.h"

#include "binding/tensors.h"
#include "platform/device.h"

namespace fusedops {
namespace {

// Each argument is encoded as a tag followed by that tag's own data, so that different calls cannot have the same
// encoding.
struct Signature {
  enum Tag { kNone, kInteger, kFloat, kDType, kTuple, kTensor };
  static constexpr int kWords = 256, kMostAtOnce = 2 + 2 * kMaxRank;
  int64_t words[kWords], addresses[kWords / 2 + Recording::kMaxPatches];
  int size = 0, tensors = 0;

  // The first tensor so far that starts at this address, which may be this one.
  int64_t first_at(int64_t address) {
    addresses[tensors++] = address;
    int index = 0;
    while (addresses[index] != address) ++index;
    return index;
  }

  bool put(int64_t tag, int64_t value) {
    words[size++] = tag, words[size++] = value;
    return true;
  }

  bool add_items(PyObject* sequence) {
    const Py_ssize_t length = length_of(sequence);
    bool known = put(kTuple, length);
    for (Py_ssize_t i = 0; known && i < length; ++i) known = add(item_of(sequence, i));
    return known;
  }

  bool add(PyObject* item) {
    if (!item || size > kWords - kMostAtOnce) return false;
    if (item == Py_None) return put(kNone, 0);
    if (PyLong_Check(item)) {
      int overflow = 0;
      return put(kInteger, PyLong_AsLongLongAndOverflow(item, &overflow)) && !overflow;
    }
    if (PyTuple_Check(item) || PyList_Check(item)) {
      const int before = tensors;  // A plan can refer only to top-level tensors, so a sequence may hold none.
      return add_items(item) && tensors == before;
    }
    if (Description tensor; describe(item, false, tensor)) {
      put(kTensor | tensor.dtype << 8 | tensor.rank << 16 | (tensor.address & 1) << 24 | first_at(tensor.address) << 32,
          tensor.device);
      for (int axis = 0; axis < tensor.rank; ++axis) put(tensor.sizes[axis], tensor.strides[axis]);
      return true;
    }
    if (PyFloat_Check(item)) {
      const double value = PyFloat_AsDouble(item);
      int64_t bits;
      memcpy(&bits, &value, sizeof bits);
      return put(kFloat, bits);
    }
    return dtype_number(item) >= 0 && put(kDType, dtype_number(item));
  }
};

PyObject* call(PyObject* function, PyObject* argument) {
  return PyObject_CallFunctionObjArgs(function, argument, nullptr);
}

PyObject* follow(PyObject* plan, Signature& signature, PyObject* first, PyObject* current_device,
                 PyObject* raw_stream) {
  Recording recording;
  memcpy(&recording, PyBytes_AsString(PyTuple_GetItem(plan, 0)), sizeof recording);
  const Result device(call(current_device, nullptr));
  if (!device.object) return nullptr;
  if (device.integer() != recording.device) return Py_BuildValue("");  // That needs torch's device guard.

  PyObject *const allocators = PyTuple_GetItem(plan, 1), *const pattern = PyTuple_GetItem(plan, 2);
  const Py_ssize_t count = PyTuple_Size(allocators);
  const Result fresh(PyTuple_New(count));
  if (!fresh.object) return nullptr;
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyObject* const tensor = call(PyTuple_GetItem(allocators, i), first);
    if (!tensor) return nullptr;
    PyTuple_SetItem(fresh.object, i, tensor);
    signature.addresses[signature.tensors++] = reinterpret_cast<intptr_t>(address_of(tensor));
    if (PyErr_Occurred()) return nullptr;
  }
  for (int i = 0; i < recording.patch_count; ++i) {
    memcpy(recording.params + recording.patches[i].offset, signature.addresses + recording.patches[i].tensor,
           sizeof(void*));
  }
  const int64_t stream = Result(call(raw_stream, device.object)).integer();
  if (PyErr_Occurred()) return nullptr;
  if (const Status status = run_released(recording.run, recording.params, recording.device, stream)) {
    return PyErr_Format(PyExc_RuntimeError, "a fusedops kernel failed on GPU %d: %s", recording.device, status);
  }
  if (pattern == Py_None) return PySequence_GetItem(fresh.object, 0);
  PyObject* const results = PyTuple_New(PyTuple_Size(pattern));
  for (Py_ssize_t i = 0, next = 0; results && i < PyTuple_Size(pattern); ++i) {
    PyObject* item = PyTuple_GetItem(pattern, i);
    if (item == Py_Ellipsis) item = PyTuple_GetItem(fresh.object, next++);
    Py_IncRef(item);
    PyTuple_SetItem(results, i, item);
  }
  return results;
}

}  // namespace

Status run_released(Status (*run)(const void*, Stream), const void* params, int device, int64_t stream) {
  // A launch blocks while the GPU's queue is full, and other Python threads should run meanwhile.
  PyThreadState* const thread = PyEval_SaveThread();
  Status status = use_device(device);
  if (!status) status = run(params, reinterpret_cast<Stream>(stream));
  PyEval_RestoreThread(thread);
  return status;
}

PyObject* repeat(PyObject*, PyObject* arguments) {
  PyObject *plans, *given, *current_device, *raw_stream;
  if (!PyArg_UnpackTuple(arguments, "repeat", 4, 4, &plans, &given, &current_device, &raw_stream)) return nullptr;
  Signature signature;
  if (!signature.add_items(given)) return Py_BuildValue("");
  const Result key(
      PyBytes_FromStringAndSize(reinterpret_cast<const char*>(signature.words), signature.size * sizeof(int64_t)));
  if (!key.object) return nullptr;
  PyObject* const plan = PyDict_GetItem(plans, key.object);
  PyObject* const answer = plan ? plan : key.object;
  Py_IncRef(answer);
  if (!plan || plan == Py_None) return answer;
  const Result held(plan);  // Another thread may empty `plans` while this one allocates.
  return follow(plan, signature, PyTuple_GetItem(given, 0), current_device, raw_stream);
}

}  // namespace fusedops
