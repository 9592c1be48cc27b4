// fusedops._C: the functions that Python calls. fusedops/_native.py is their only caller.
#include <Python.h>

#include <new>

#include "binding/calls.h"
#include "binding/reader.h"
#include "binding/tapes.h"
#include "binding/tensors.h"
#include "platform/device.h"

namespace fusedops {
namespace {

template <class Params, Status (*kLauncher)(const Params&, Stream)>
Status run(const void* params, Stream stream) {
  Params copy;
  memcpy(&copy, params, sizeof copy);
  return kLauncher(copy, stream);
}

// f(device, *fields of Params, with a number for each tensor) -> the bytes of a Recording
template <class Params, Status (*kLauncher)(const Params&, Stream)>
PyObject* recorder(PyObject*, PyObject* arguments) {
  Recording recording = {run<Params, kLauncher>};
  static_assert(sizeof(Params) <= sizeof recording.params);
  Reader read(arguments, &recording);
  read(recording.device, *new (recording.params) Params{});
  return read.finish() ? PyBytes_FromStringAndSize(reinterpret_cast<char*>(&recording), sizeof recording) : nullptr;
}

// f(device, stream, *fields of Params) -> None, or the failure's text
template <class Params, Status (*kLauncher)(const Params&, Stream)>
PyObject* launcher(PyObject*, PyObject* arguments) {
  int device = 0;
  int64_t stream = 0;
  Params params = {};
  Reader read(arguments);
  read(device, stream, params);
  return read.finish() ? Py_BuildValue("z", run_released(run<Params, kLauncher>, &params, device, stream)) : nullptr;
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
    {"record_bias_act", recorder<BiasActParams, bias_act>, METH_VARARGS, nullptr},
    {"bias_act_workspace_bytes", query<BiasActShape, bias_act_workspace_bytes>, METH_VARARGS, nullptr},
    {"upfirdn2d", launcher<Upfirdn2dParams, upfirdn2d>, METH_VARARGS, nullptr},
    {"record_upfirdn2d", recorder<Upfirdn2dParams, upfirdn2d>, METH_VARARGS, nullptr},
    {"filtered_lrelu", launcher<FilteredLreluParams, filtered_lrelu>, METH_VARARGS, nullptr},
    {"record_filtered_lrelu", recorder<FilteredLreluParams, filtered_lrelu>, METH_VARARGS, nullptr},
    {"layer_norm", launcher<LayerNormParams, layer_norm>, METH_VARARGS, nullptr},
    {"record_layer_norm", recorder<LayerNormParams, layer_norm>, METH_VARARGS, nullptr},
    {"layer_norm_backward", launcher<LayerNormBackwardParams, layer_norm_backward>, METH_VARARGS, nullptr},
    {"record_layer_norm_backward", recorder<LayerNormBackwardParams, layer_norm_backward>, METH_VARARGS, nullptr},
    {"layer_norm_workspace_bytes", query<NormShape, layer_norm_workspace_bytes>, METH_VARARGS, nullptr},
    {"group_norm", launcher<GroupNormParams, group_norm>, METH_VARARGS, nullptr},
    {"record_group_norm", recorder<GroupNormParams, group_norm>, METH_VARARGS, nullptr},
    {"group_norm_backward", launcher<GroupNormBackwardParams, group_norm_backward>, METH_VARARGS, nullptr},
    {"record_group_norm_backward", recorder<GroupNormBackwardParams, group_norm_backward>, METH_VARARGS, nullptr},
    {"group_norm_workspace_bytes", query<GroupShape, group_norm_workspace_bytes>, METH_VARARGS, nullptr},
    {"scale_weights", launcher<ScaleWeightsParams, scale_weights>, METH_VARARGS, nullptr},
    {"combine", launcher<CombineParams, combine>, METH_VARARGS, nullptr},
    {"extents", launcher<ExtentsParams, extents>, METH_VARARGS, nullptr},
    {"softmax", launcher<SoftmaxParams, softmax>, METH_VARARGS, nullptr},
    {"softmax_backward", launcher<SoftmaxBackwardParams, softmax_backward>, METH_VARARGS, nullptr},
    {"styled_act", launcher<StyledActParams, styled_act>, METH_VARARGS, nullptr},
    {"styled_act_backward", launcher<StyledActBackwardParams, styled_act_backward>, METH_VARARGS, nullptr},
    {"styled_act_second", launcher<StyledActSecondParams, styled_act_second>, METH_VARARGS, nullptr},
    {"modulate", launcher<ModulateParams, modulate>, METH_VARARGS, nullptr},
    {"modulate_backward", launcher<ModulateBackwardParams, modulate_backward>, METH_VARARGS, nullptr},
    {"residual_block", launcher<ResidualBlockParams, residual_block>, METH_VARARGS, nullptr},
    {"pack", launcher<PackParams, pack>, METH_VARARGS, nullptr},
    {"multi_tensor_Scale", kRuleLauncher<ScaleRule>, METH_VARARGS, nullptr},
    {"multi_tensor_Axpby", kRuleLauncher<AxpbyRule>, METH_VARARGS, nullptr},
    {"multi_tensor_Norm", kRuleLauncher<NormRule>, METH_VARARGS, nullptr},
    {"multi_tensor_Sgd", kRuleLauncher<SgdRule>, METH_VARARGS, nullptr},
    {"multi_tensor_Adam", kRuleLauncher<AdamRule>, METH_VARARGS, nullptr},
    {"multi_tensor_AmsGrad", kRuleLauncher<AmsGradRule>, METH_VARARGS, nullptr},
    {"multi_tensor_Adagrad", kRuleLauncher<AdagradRule>, METH_VARARGS, nullptr},
    {"multi_tensor_NovoGrad", kRuleLauncher<NovoGradRule>, METH_VARARGS, nullptr},
    {"multi_tensor_Lamb", kRuleLauncher<LambRule>, METH_VARARGS, nullptr},
    {"multi_tensor_Trust", kRuleLauncher<TrustRule>, METH_VARARGS, nullptr},
    {"multi_tensor_LambFinish", kRuleLauncher<LambFinishRule>, METH_VARARGS, nullptr},
    {"describe_torch", describe_torch, METH_VARARGS, nullptr},
    {"describe_call", describe_call, METH_VARARGS, nullptr},
    {"repeat", repeat, METH_VARARGS, nullptr},
    {"run_steps", run_steps, METH_VARARGS, nullptr},
    {"tabulate", tabulate, METH_O, nullptr},
    {"probe", probe, METH_VARARGS, nullptr},
    {"driver_version", driver, METH_NOARGS, nullptr},
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_C", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace fusedops

PyMODINIT_FUNC PyInit__C() { return fusedops::intern_names() ? PyModule_Create(&fusedops::definition) : nullptr; }
