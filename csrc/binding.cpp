// fusedops._C: turns a flat tuple of Python values into a launcher's parameter struct. It knows nothing of torch but
// the name of the method `data_ptr`. It checks nothing either: fusedops/ops validates every argument first.
#include <Python.h>

#include <type_traits>

#include "bias_act/bias_act.h"
#include "filtered_lrelu/filtered_lrelu.h"
#include "layer_norm/layer_norm.h"
#include "multi_tensor/multi_tensor.h"
#include "platform/device.h"
#include "upfirdn2d/upfirdn2d.h"

namespace fusedops {
namespace {

PyObject* data_ptr_name;

// Reads a tuple from left to right. After the first failure it reads nothing, and the Python error stands.
class Reader {
 public:
  explicit Reader(PyObject* tuple) : tuple_(tuple) {}
  Reader(const Reader&) = delete;
  ~Reader() {
    while (void** const block = blocks_) {
      blocks_ = static_cast<void**>(*block);
      PyMem_Free(block);
    }
  }

  template <class... Fields>
  void operator()(Fields&... fields) {
    (read(fields), ...);
  }

  bool finish() {
    if (!failed_ && next_ != PyTuple_Size(tuple_)) PyErr_SetString(PyExc_TypeError, "too many arguments");
    return !PyErr_Occurred();
  }

 private:
  // A pointer is given as a tensor, or as None.
  static void* address_of(PyObject* tensor) {
    if (tensor == Py_None) return nullptr;
    PyObject* const number = PyObject_CallMethodObjArgs(tensor, data_ptr_name, nullptr);
    if (!number) return nullptr;
    void* const address = PyLong_AsVoidPtr(number);
    Py_DecRef(number);
    return address;
  }

  template <class Field>
  static void convert(PyObject* item, Field& field) {
    if constexpr (std::is_pointer_v<Field>) {
      field = static_cast<Field>(address_of(item));
    } else if constexpr (std::is_floating_point_v<Field>) {
      field = static_cast<Field>(PyFloat_AsDouble(item));
    } else if constexpr (std::is_same_v<Field, bool>) {
      field = PyObject_IsTrue(item) > 0;
    } else {
      field = static_cast<Field>(PyLong_AsLongLong(item));
    }
  }

  static void convert(PyObject* item, Scalar& scalar) {
    PyObject_HasAttr(item, data_ptr_name) ? convert(item, scalar.device) : convert(item, scalar.value);
  }

  template <class Field>
  void convert(PyObject* sequence, Span<Field>& fields) {
    const Py_ssize_t size = PySequence_Size(sequence);
    void** const block = size < 0 ? nullptr : static_cast<void**>(PyMem_Malloc(sizeof(void*) + size * sizeof(Field)));
    if (!block) {
      if (size >= 0) PyErr_NoMemory();
      return;
    }
    *block = blocks_;
    blocks_ = block;
    fields = {reinterpret_cast<Field*>(block + 1), size};
    for (Py_ssize_t i = 0; i < size && !PyErr_Occurred(); ++i) {
      PyObject* const item = PySequence_GetItem(sequence, i);
      if (item) convert(item, fields[i]);
      Py_DecRef(item);
    }
  }

  template <class Field>
  void read(Field& field) {
    PyObject* const item = failed_ ? nullptr : PyTuple_GetItem(tuple_, next_++);
    if (item) convert(item, field);
    failed_ = PyErr_Occurred() != nullptr;
  }

  void read(Dims& d) { (*this)(d.n, d.c, d.h, d.w); }
  void read(Image& i) { (*this)(i.data, i.size, i.stride); }
  void read(Filter& f) { (*this)(f.data, f.is_float32, f.separable, f.height, f.width, f.stride_y, f.stride_x); }
  void read(BiasActShape& s) { (*this)(s.dtype, s.count, s.channels, s.step); }
  void read(BiasActFormula& f) {
    (*this)(f.activation, f.order, f.ref_is_output, f.ref_scale, f.alpha, f.gain, f.clamp, f.keep_nan);
  }
  void read(BiasActParams& p) {
    (*this)(p.y, p.x, p.ref, p.dy, p.bias, p.bias_is_float32, p.sums, p.sums_are_float32, p.workspace, p.shape,
            p.formula);
  }
  void read(Upfirdn2dParams& p) {
    (*this)(p.dtype, p.y, p.x, p.filter, p.up_x, p.up_y, p.down_x, p.down_y, p.pad_x, p.pad_y, p.flip, p.gain);
  }
  void read(Signs& s) { (*this)(s.cells, s.mode, s.blocks_y, s.blocks_x, s.offset_x, s.offset_y); }
  void read(FilteredLreluParams& p) {
    (*this)(p.dtype, p.y, p.x, p.up_filter, p.down_filter, p.bias, p.bias_is_float32, p.signs, p.up, p.down, p.pad_x,
            p.pad_y, p.flip, p.gain, p.slope, p.clamp, p.keep_nan, p.tensor_cores);
  }
  void read(Array& a) { (*this)(a.data, a.dtype); }
  void read(NormShape& s) { (*this)(s.rows, s.width, s.is_float64); }
  void read(LayerNormParams& p) { (*this)(p.y, p.x, p.weight, p.bias, p.mean, p.invvar, p.shape, p.eps); }
  void read(LayerNormBackwardParams& p) {
    (*this)(p.dx, p.d_weight, p.d_bias, p.dy, p.z, p.weight, p.bias, p.mean, p.invvar, p.workspace, p.shape, p.eps,
            p.rms, p.z_is_output);
  }
  void read(Moments& m) { (*this)(m.step, m.beta1, m.beta2, m.beta3, m.eps, m.decay, m.bias_correction, m.decoupled); }
  void read(Trust& t) { (*this)(t.lr, t.parameter_norms, t.update_norms); }
  void read(ScaleRule& r) { (*this)(r.scale); }
  void read(AxpbyRule& r) { (*this)(r.a, r.b, r.check_x, r.check_y); }
  void read(NormRule& r) { (*this)(r.before, r.after, r.largest); }
  void read(SgdRule& r) {
    (*this)(r.lr, r.scale, r.decay, r.momentum, r.dampening, r.nesterov, r.first_run, r.decay_last, r.round_step);
  }
  void read(AdamRule& r) { (*this)(r.lr, r.scale, r.write_gradient, r.moments); }
  void read(AdagradRule& r) { (*this)(r.lr, r.eps, r.decay, r.decoupled); }
  void read(NovoGradRule& r) { (*this)(r.lr, r.norms, r.moments); }
  void read(LambRule& r) { (*this)(r.scale, r.gradient_norm, r.max_norm, r.decays, r.moments); }
  void read(TrustRule& r) { (*this)(r.trust); }
  void read(LambFinishRule& r) { (*this)(r.trust, r.moments); }
  template <class Rule>
  void read(MultiTensorParams<Rule>& p) {
    (*this)(p.tensors.addresses, p.tensors.dtypes, p.tensors.sizes, p.flag, p.skip, p.norms, p.workspace, p.rule);
  }

  void** blocks_ = nullptr;  // The spans' memory. Each block starts with the address of the one before.
  PyObject* tuple_;
  Py_ssize_t next_ = 0;
  bool failed_ = false;
};

// f(device, stream, *fields of Params) -> None, or the failure's text
template <class Params, Status (*kLauncher)(const Params&, Stream)>
PyObject* launcher(PyObject*, PyObject* arguments) {
  int device = 0;
  int64_t stream = 0;
  Params params = {};
  Reader read(arguments);
  read(device, stream, params);
  if (!read.finish()) return nullptr;
  // A launch blocks while the GPU's queue is full, and other Python threads should run meanwhile.
  PyThreadState* const thread = PyEval_SaveThread();
  Status status = use_device(device);
  if (!status) status = kLauncher(params, reinterpret_cast<Stream>(stream));
  PyEval_RestoreThread(thread);
  return Py_BuildValue("z", status);
}

// f(*fields of Input) -> int, for sizes that Python must allocate.
template <class Input, int64_t (*kQuery)(const Input&)>
PyObject* query(PyObject*, PyObject* arguments) {
  Input input = {};
  Reader read(arguments);
  read(input);
  return read.finish() ? PyLong_FromLongLong(kQuery(input)) : nullptr;
}

// f(device) -> (None or the failure's text, the architecture of the code that runs there)
PyObject* probe(PyObject*, PyObject* arguments) {
  int device = 0;
  if (!PyArg_ParseTuple(arguments, "i", &device)) return nullptr;
  int architecture = 0;
  Status status = use_device(device);
  if (!status) status = probe_device(architecture);
  return Py_BuildValue("zi", status, architecture);
}

PyObject* driver(PyObject*, PyObject*) { return PyLong_FromLong(driver_version()); }

template <class Rule>
constexpr PyCFunction kRuleLauncher = launcher<MultiTensorParams<Rule>, multi_tensor<Rule>>;

PyMethodDef methods[] = {
    {"bias_act", launcher<BiasActParams, bias_act>, METH_VARARGS, nullptr},
    {"bias_act_workspace_bytes", query<BiasActShape, bias_act_workspace_bytes>, METH_VARARGS, nullptr},
    {"upfirdn2d", launcher<Upfirdn2dParams, upfirdn2d>, METH_VARARGS, nullptr},
    {"filtered_lrelu", launcher<FilteredLreluParams, filtered_lrelu>, METH_VARARGS, nullptr},
    {"layer_norm", launcher<LayerNormParams, layer_norm>, METH_VARARGS, nullptr},
    {"layer_norm_backward", launcher<LayerNormBackwardParams, layer_norm_backward>, METH_VARARGS, nullptr},
    {"layer_norm_workspace_bytes", query<NormShape, layer_norm_workspace_bytes>, METH_VARARGS, nullptr},
    {"multi_tensor_Scale", kRuleLauncher<ScaleRule>, METH_VARARGS, nullptr},
    {"multi_tensor_Axpby", kRuleLauncher<AxpbyRule>, METH_VARARGS, nullptr},
    {"multi_tensor_Norm", kRuleLauncher<NormRule>, METH_VARARGS, nullptr},
    {"multi_tensor_Sgd", kRuleLauncher<SgdRule>, METH_VARARGS, nullptr},
    {"multi_tensor_Adam", kRuleLauncher<AdamRule>, METH_VARARGS, nullptr},
    {"multi_tensor_Adagrad", kRuleLauncher<AdagradRule>, METH_VARARGS, nullptr},
    {"multi_tensor_NovoGrad", kRuleLauncher<NovoGradRule>, METH_VARARGS, nullptr},
    {"multi_tensor_Lamb", kRuleLauncher<LambRule>, METH_VARARGS, nullptr},
    {"multi_tensor_Trust", kRuleLauncher<TrustRule>, METH_VARARGS, nullptr},
    {"multi_tensor_LambFinish", kRuleLauncher<LambFinishRule>, METH_VARARGS, nullptr},
    {"probe", probe, METH_VARARGS, nullptr},
    {"driver_version", driver, METH_NOARGS, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace fusedops

PyMODINIT_FUNC PyInit__C() {
  fusedops::data_ptr_name = PyUnicode_InternFromString("data_ptr");
  return fusedops::data_ptr_name ? PyModule_Create(&fusedops::definition) : nullptr;
}
