// Reading a tensor through Python's attributes costs half a microsecond, which an optimizer pays hundreds of times a
// step. New torch offers DLPack's exchange table, a stable C interface that is ten times as fast.
#include "binding/tensors.h"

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

PyObject *tensor_type, *parameter_type, *dtypes[kDTypes], *is_neg, *untyped_storage;
int (*borrow)(void*, DlTensor*);

struct {
  PyObject *data_ptr, *dtype, *get_device, *is_contiguous, *is_cuda, *numel, *shape, *storage, *stride;
} names;

Result call(PyObject* tensor, PyObject* name) { return Result(PyObject_CallMethodObjArgs(tensor, name, nullptr)); }
Result get(PyObject* tensor, PyObject* name) { return Result(PyObject_GetAttr(tensor, name)); }

bool has_plain_type(PyObject* tensor) {
  PyObject* const type = reinterpret_cast<PyObject*>(Py_TYPE(tensor));
  return type == tensor_type || type == parameter_type;
}

bool read_exchanged(PyObject* tensor, Description& out) {
  DlTensor in;
  if (borrow(tensor, &in) || in.rank > kMaxRank || in.lanes != 1) return false;
  if (in.device_type != kDlCpu && in.device_type != kDlCuda) return false;
  out.address = reinterpret_cast<intptr_t>(in.data) + in.byte_offset;
  out.device = in.device_type == kDlCuda ? in.device : -1;
  const int floating = in.bits == 16 ? 0 : in.bits == 32 ? 2 : 3;
  out.dtype = in.code == kDlFloat                      ? floating
              : in.code == kDlBrain                    ? 1
              : in.code == kDlUnsigned && in.bits == 8 ? kUInt8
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

// A storage can be resized under its tensors, as sharding libraries do. A view of it then has a wild address.
bool lies_in_storage(PyObject* tensor, const Description& in) {
  const bool untyped = untyped_storage != Py_None;  // Before torch 2.0, a storage counts elements.
  const Result storage =
      untyped ? Result(PyObject_CallFunctionObjArgs(untyped_storage, tensor, nullptr)) : call(tensor, names.storage);
  const int64_t begin = storage.object ? call(storage.object, names.data_ptr).integer() : 0;
  if (begin <= 0) return false;
  const int64_t size = PyObject_Length(storage.object);
  return size > 0 && in.end() <= begin + size * (untyped ? 1 : kElementBytes[in.dtype]);
}

}  // namespace

int dtype_number(PyObject* dtype) {
  int number = kDTypes - 1;
  while (number >= 0 && dtypes[number] != dtype) --number;
  return number;
}

bool is_tensor(PyObject* object) { return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(tensor_type)); }

bool describe_if_quick(PyObject* tensor, Description& out) {
  const bool is_read = borrow && has_plain_type(tensor) && read_exchanged(tensor, out) && out.dtype >= 0;
  if (!is_read) PyErr_Clear();
  return is_read;
}

bool describe(PyObject* tensor, bool may_flatten, Description& out) {
  if (!has_plain_type(tensor)) return false;
  bool plain = (borrow ? read_exchanged(tensor, out) : read_attributes(tensor, may_flatten, out)) && out.dtype >= 0;
  if (plain && out.count()) {
    plain = lies_in_storage(tensor, out) &&
            (is_neg == Py_None || Result(PyObject_CallFunctionObjArgs(is_neg, tensor, nullptr)).object == Py_False);
  }
  if (!plain) PyErr_Clear();
  return plain;
}

bool intern_names() {
  const auto intern = PyUnicode_InternFromString;
  names = {intern("data_ptr"), intern("dtype"), intern("get_device"), intern("is_contiguous"), intern("is_cuda"),
           intern("numel"),    intern("shape"), intern("storage"),    intern("stride")};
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
  if (!PyArg_ParseTuple(arguments, "OO(OOOOO)OOO", &tensor_type, &parameter_type, dtypes, dtypes + 1, dtypes + 2,
                        dtypes + 3, dtypes + 4, &is_neg, &untyped_storage, &exchange))
    return nullptr;
  Py_IncRef(arguments);  // Keeps them all alive.
  const char* const name = "dlpack_exchange_api";
  const auto* table = static_cast<const DlExchange*>(
      PyCapsule_IsValid(exchange, name) ? PyCapsule_GetPointer(exchange, name) : nullptr);
  borrow = table && table->major == 1 ? table->borrow : nullptr;
  return Py_BuildValue("");
}

}  // namespace fusedops
