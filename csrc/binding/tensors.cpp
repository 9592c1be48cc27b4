// Reading a tensor through Python's attributes costs half a microsecond, which an optimizer pays hundreds of times a
// step. New torch offers DLPack's exchange table, a stable C interface that is ten times as fast.
#include "binding/tensors.h"

#include <string.h>

#include "multi_tensor/multi_tensor.h"

namespace fusedops {
namespace {

// The layouts of DLPack 1.x.
struct DlTensor {
  char* data;
  int32_t device_type, device, rank;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t *sizes, *strides;
  uint64_t byte_offset;
};

struct DlExchange {
  uint32_t major, minor;
  void *older, *allocate, *to_owned, *from_owned;
  int (*borrow)(void* tensor, DlTensor* out);
};

constexpr int kDlCpu = 1, kDlCuda = 2, kDlUnsigned = 1, kDlFloat = 2, kDlBrain = 4;
// uint8, for saved signs, follows the values of DType.
constexpr int kDTypes = 5, kMaxRank = 8;

PyObject *tensor_type, *parameter_type, *dtypes[kDTypes], *is_neg;
int (*borrow)(void*, DlTensor*);

struct {
  PyObject *data_ptr, *dtype, *get_device, *is_contiguous, *is_cuda, *numel, *shape, *stride;
} names;

// Owns a reference, which is null after a failure.
struct Result {
  PyObject* const object;

  explicit Result(PyObject* owned) : object(owned) {}
  Result(const Result&) = delete;
  ~Result() { Py_DecRef(object); }

  int64_t integer() const { return object ? PyLong_AsLongLong(object) : -1; }
};

Result call(PyObject* tensor, PyObject* name) { return Result(PyObject_CallMethodObjArgs(tensor, name, nullptr)); }
Result get(PyObject* tensor, PyObject* name) { return Result(PyObject_GetAttr(tensor, name)); }

int dtype_number(PyObject* dtype) {
  int number = kDTypes - 1;
  while (number >= 0 && dtypes[number] != dtype) --number;
  return number;
}

struct Description {
  int64_t address, device, dtype, rank, sizes[kMaxRank], strides[kMaxRank];  // The device is -1 unless it is a GPU.

  int64_t count() const {
    int64_t product = 1;
    for (int axis = 0; axis < rank; ++axis) product *= sizes[axis];
    return product;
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

bool read_exchanged(PyObject* tensor, Description& out) {
  DlTensor in;
  if (borrow(tensor, &in) || in.rank > kMaxRank || in.lanes != 1) return false;
  if (in.device_type != kDlCpu && in.device_type != kDlCuda) return false;
  out.address = reinterpret_cast<intptr_t>(in.data) + in.byte_offset;
  out.device = in.device_type == kDlCuda ? in.device : -1;
  const int floating = in.bits == 16 ? 0 : in.bits == 32 ? 2 : 3;
  out.dtype = in.code == kDlFloat                      ? floating
              : in.code == kDlBrain                    ? 1
              : in.code == kDlUnsigned && in.bits == 8 ? 4
                                                       : -1;
  out.rank = in.rank;
  for (int axis = 0; axis < in.rank; ++axis) out.sizes[axis] = in.sizes[axis], out.strides[axis] = in.strides[axis];
  return true;
}

bool read_axes(const Result& tuple, int64_t& rank, int64_t* out) {
  if (!tuple.object || (rank = PyTuple_Size(tuple.object)) > kMaxRank) return false;
  for (int axis = 0; axis < rank; ++axis) out[axis] = PyLong_AsLongLong(PyTuple_GetItem(tuple.object, axis));
  return !PyErr_Occurred();
}

bool read_attributes(PyObject* tensor, bool may_flatten, Description& out) {
  if ((out.address = call(tensor, names.data_ptr).integer()) < 0) return false;
  out.device = get(tensor, names.is_cuda).object == Py_True ? call(tensor, names.get_device).integer() : -1;
  out.dtype = dtype_number(get(tensor, names.dtype).object);
  if (may_flatten && call(tensor, names.is_contiguous).object == Py_True) {
    out.rank = out.strides[0] = 1;
    return (out.sizes[0] = call(tensor, names.numel).integer()) >= 0;
  }
  return read_axes(get(tensor, names.shape), out.rank, out.sizes) &&
         read_axes(call(tensor, names.stride), out.rank, out.strides);
}

// False, with no error set, unless the tensor is plain. If `may_flatten`, a contiguous one may be given one axis.
bool describe(PyObject* tensor, bool may_flatten, Description& out) {
  PyObject* const type = reinterpret_cast<PyObject*>(Py_TYPE(tensor));
  if (type != tensor_type && type != parameter_type) return false;
  bool plain = (borrow ? read_exchanged(tensor, out) : read_attributes(tensor, may_flatten, out)) && out.dtype >= 0;
  if (plain && out.count()) {
    plain = out.address &&
            (is_neg == Py_None || Result(PyObject_CallFunctionObjArgs(is_neg, tensor, nullptr)).object == Py_False);
  }
  if (!plain) PyErr_Clear();
  return plain;
}

// Each value is a tag and what that tag calls for, so that different tuples cannot spell the same words.
struct Signature {
  enum Tag { kNone, kInteger, kFloat, kDType, kTuple, kTensor };
  static constexpr int kWords = 256, kMostAtOnce = 2 + 2 * kMaxRank;
  int64_t words[kWords], addresses[kWords / 2];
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

  bool add(PyObject* item) {
    if (size > kWords - kMostAtOnce) return false;
    if (item == Py_None) return put(kNone, 0);
    if (PyLong_Check(item)) {
      int overflow = 0;
      return put(kInteger, PyLong_AsLongLongAndOverflow(item, &overflow)) && !overflow;
    }
    if (PyTuple_Check(item)) {
      const Py_ssize_t length = PyTuple_Size(item);
      bool known = put(kTuple, length);
      for (Py_ssize_t i = 0; known && i < length; ++i) known = add(PyTuple_GetItem(item, i));
      return known;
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

Py_ssize_t length_of(PyObject* sequence) {
  return PyList_Check(sequence) ? PyList_Size(sequence) : PyTuple_Check(sequence) ? PyTuple_Size(sequence) : 0;
}

// Borrowed, or null past the end.
PyObject* item_of(PyObject* sequence, Py_ssize_t index) {
  if (index >= length_of(sequence)) return nullptr;
  return PyList_Check(sequence) ? PyList_GetItem(sequence, index) : PyTuple_GetItem(sequence, index);
}

// Returns the blocks, or -1.
int64_t fill_table(PyObject* lists, int64_t* words) {
  const TensorLists table = {words};
  int64_t blocks = 0, device = 0;
  Description first, other;
  for (int64_t entry = 0; entry < table.entries(); ++entry) {
    for (int list = 0; list < table.lists(); ++list) {
      Description& tensor = list ? other : first;
      PyObject* const tensors = item_of(lists, list);
      PyObject* const item = tensors && length_of(tensors) == table.entries() ? item_of(tensors, entry) : nullptr;
      if (!item || !describe(item, true, tensor) || tensor.dtype > int(DType::kFloat32)) return -1;
      if (!entry && !list) device = tensor.device;
      if (tensor.device != device || tensor.count() != first.count()) return -1;
      if (!(tensor.is_contiguous() && first.is_contiguous()) && !(tensor.is_laid_out_as(first) && first.is_dense()))
        return -1;
      words[table.tensor_at(entry, list)] = tensor.address;
      words[table.tensor_at(entry, list) + 1] = tensor.dtype;
    }
    words[table.size_at(entry)] = first.count();
    blocks += (first.count() + kChunk - 1) / kChunk;
  }
  return blocks;
}

}  // namespace

bool intern_names() {
  const auto intern = PyUnicode_InternFromString;
  names = {intern("data_ptr"), intern("dtype"), intern("get_device"), intern("is_contiguous"),
           intern("is_cuda"),  intern("numel"), intern("shape"),      intern("stride")};
  return !PyErr_Occurred();
}

bool has_address(PyObject* object) { return PyObject_HasAttr(object, names.data_ptr); }

void* address_of(PyObject* tensor) {
  if (tensor == Py_None) return nullptr;
  const int64_t address = call(tensor, names.data_ptr).integer();
  if (!address && call(tensor, names.numel).integer() > 0) {
    PyErr_SetString(PyExc_RuntimeError,
                    "fusedops got a tensor whose memory has been freed. If it is sharded, gather it first.");
  }
  return reinterpret_cast<void*>(address);
}

PyObject* describe_torch(PyObject*, PyObject* arguments) {
  PyObject* exchange = nullptr;
  if (!PyArg_ParseTuple(arguments, "OO(OOOOO)OO", &tensor_type, &parameter_type, dtypes, dtypes + 1, dtypes + 2,
                        dtypes + 3, dtypes + 4, &is_neg, &exchange))
    return nullptr;
  Py_IncRef(arguments);  // Keeps them all alive.
  const char* const name = "dlpack_exchange_api";
  const auto* table = static_cast<const DlExchange*>(
      PyCapsule_IsValid(exchange, name) ? PyCapsule_GetPointer(exchange, name) : nullptr);
  borrow = table && table->major == 1 ? table->borrow : nullptr;
  return Py_BuildValue("");
}

PyObject* signature(PyObject*, PyObject* arguments) {
  Signature made;
  if (!made.add(arguments)) return Py_BuildValue("");
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(made.words), made.size * sizeof(int64_t));
}

PyObject* tabulate(PyObject*, PyObject* lists) {
  const int64_t head[] = {length_of(lists), length_of(lists) ? length_of(item_of(lists, 0)) : 0};
  if (!head[1]) return Py_BuildValue("");
  const Result bytes(PyBytes_FromStringAndSize(nullptr, TensorLists{head}.size_at(head[1]) * sizeof(int64_t)));
  if (!bytes.object) return nullptr;
  int64_t* const words = reinterpret_cast<int64_t*>(PyBytes_AsString(bytes.object));
  memcpy(words, head, sizeof head);
  const int64_t blocks = fill_table(lists, words);
  return blocks < 0 ? Py_BuildValue("") : Py_BuildValue("ON", bytes.object, PyLong_FromLongLong(blocks));
}

}  // namespace fusedops
