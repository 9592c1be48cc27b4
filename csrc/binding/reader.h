// Turns a flat tuple of Python values into a launcher's parameter struct. fusedops/ops has validated them.
#pragma once

#include <Python.h>

#include <type_traits>

#include "bias_act/bias_act.h"
#include "binding/replay.h"
#include "binding/tensors.h"
#include "filtered_lrelu/filtered_lrelu.h"
#include "group_norm/group_norm.h"
#include "layer_norm/layer_norm.h"
#include "modulate/modulate.h"
#include "multi_tensor/multi_tensor.h"
#include "pack/pack.h"
#include "residual_block/residual_block.h"
#include "scaled_conv/scaled_conv.h"
#include "softmax/softmax.h"
#include "styled_act/styled_act.h"
#include "upfirdn2d/upfirdn2d.h"

namespace fusedops {

// Reads a tuple from left to right. After the first failure it reads nothing, and the Python error stands.
class Reader {
 public:
  // Given a recording, it notes where each pointer goes, and takes an integer for the tensor's number.
  explicit Reader(PyObject* tuple, Recording* recording = nullptr) : tuple_(tuple), recording_(recording) {}

  template <class... Fields>
  void operator()(Fields&... fields) {
    (read(fields), ...);
  }

  bool finish() {
    if (!failed_ && next_ != PyTuple_Size(tuple_)) PyErr_SetString(PyExc_TypeError, "too many arguments");
    return !PyErr_Occurred();
  }

 private:
  template <class Field>
  void convert(PyObject* item, Field& field) {
    if constexpr (std::is_pointer_v<Field>) {
      field = recording_ ? nullptr : static_cast<Field>(address_of(item));
      if (!recording_ || item == Py_None) return;
      const size_t offset = reinterpret_cast<char*>(&field) - recording_->params;
      recording_->patches[recording_->patch_count++] = {offset, PyLong_AsLongLong(item)};
    } else if constexpr (std::is_floating_point_v<Field>) {
      field = static_cast<Field>(PyFloat_AsDouble(item));
    } else if constexpr (std::is_same_v<Field, bool>) {
      field = PyObject_IsTrue(item) > 0;
    } else {
      field = static_cast<Field>(PyLong_AsLongLong(item));
    }
  }

  void convert(PyObject* item, Scalar& scalar) {
    PyFloat_Check(item) || !has_address(item) ? convert(item, scalar.value) : convert(item, scalar.device);
  }

  static void convert(PyObject* item, TensorLists& lists) {
    lists.words = reinterpret_cast<const int64_t*>(PyBytes_AsString(item));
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
            p.formula, p.processors);
  }
  void read(Upfirdn2dParams& p) {
    (*this)(p.dtype, p.y, p.x, p.filter, p.up_x, p.up_y, p.down_x, p.down_y, p.pad_x, p.pad_y, p.flip, p.gain,
            p.processors);
  }
  void read(Signs& s) { (*this)(s.cells, s.mode, s.blocks_y, s.blocks_x, s.offset_x, s.offset_y); }
  void read(FilteredLreluParams& p) {
    (*this)(p.dtype, p.y, p.x, p.up_filter, p.down_filter, p.bias, p.bias_is_float32, p.signs, p.up, p.down, p.pad_x,
            p.pad_y, p.flip, p.gain, p.slope, p.clamp, p.keep_nan, p.tensor_cores, p.processors);
  }
  void read(Array& a) { (*this)(a.data, a.dtype); }
  void read(NormShape& s) { (*this)(s.rows, s.width, s.is_float64); }
  void read(LayerNormParams& p) { (*this)(p.y, p.x, p.weight, p.bias, p.mean, p.invvar, p.shape, p.eps); }
  void read(LayerNormBackwardParams& p) {
    (*this)(p.dx, p.d_weight, p.d_bias, p.dy, p.z, p.weight, p.bias, p.mean, p.invvar, p.workspace, p.shape, p.eps,
            p.rms, p.z_is_output);
  }
  void read(GroupShape& s) { (*this)(s.dtype, s.batch, s.channels, s.pixels, s.groups, s.channels_last, s.processors); }
  void read(Table& t) { (*this)(t.data, t.dtype, t.image_stride, t.channel_stride); }
  void read(Normalization& n) {
    (*this)(n.x, n.shape, n.scale, n.offset, n.weight, n.bias, n.mask, n.activation, n.alpha, n.eps, n.keep);
  }
  void read(GroupNormParams& p) { (*this)(p.y, p.y_dtype, p.statistics, p.workspace, p.gain, p.norm); }
  void read(GroupNormBackwardParams& p) {
    (*this)(p.du, p.sums, p.workspace, p.statistics, p.dy, p.du_dtype, p.dy_dtype, p.dy_scale, p.dy_image_scale,
            p.norm);
  }
  void read(ScaleWeightsParams& p) {
    (*this)(p.scaled, p.scales, p.gains, p.w, p.first, p.second, p.outputs, p.inputs, p.transposed, p.input_limit,
            p.weight_limit);
  }
  void read(CombineParams& p) {
    (*this)(p.y, p.x, p.residual, p.y_dtype, p.x_dtype, p.residual_dtype, p.tail, p.scale, p.image_scale, p.offset,
            p.batch, p.pixels, p.channels, p.tail_channels, p.gain);
  }
  void read(ExtentsParams& p) { (*this)(p.extents, p.workspace, p.x, p.shape); }
  void read(Scores& s) { (*this)(s.dtype, s.batch, s.heads, s.queries, s.keys, s.scale, s.causal); }
  void read(SoftmaxParams& p) { (*this)(p.y, p.x, p.mask, p.mask_is_shared, p.scores); }
  void read(SoftmaxBackwardParams& p) { (*this)(p.dx, p.dy, p.y, p.scores); }
  void read(Features& f) { (*this)(f.data, f.dtype, f.channels, f.channels_last); }
  void read(Factors& f) { (*this)(f.data, f.pitch); }
  void read(ToRgb& r) { (*this)(r.image, r.weight, r.styles, r.bias, r.skip, r.planes, r.gain, r.clamp); }
  void read(StyledActParams& p) {
    (*this)(p.y, p.x, p.batch, p.channels, p.height, p.width, p.blur, p.scales, p.styles, p.noise, p.noise_strength,
            p.bias, p.slope, p.gain, p.clamp, p.keep_nan, p.rgb);
  }
  void read(StyledActBackwardParams& p) { (*this)(p.dx, p.sums, p.d_noise, p.parts, p.slices, p.forward); }
  void read(StyledActSecondParams& p) {
    (*this)(p.for_x, p.for_dy, p.sums, p.for_image, p.ddx, p.table, p.parts, p.slices, p.forward);
  }
  void read(ModulateParams& p) {
    (*this)(p.weights, p.dtype, p.scales, p.unit_styles, p.weight, p.styles, p.input_gain, p.batch, p.outputs, p.inputs,
            p.size, p.padded_outputs, p.padded_inputs, p.arrangement, p.demodulate, p.weight_gain, p.eps, p.gain);
  }
  void read(ModulateBackwardParams& p) { (*this)(p.d_styles, p.d_weight, p.squares, p.pull, p.forward); }
  void read(ResidualBlockParams& p) {
    (*this)(p.y, p.x, p.other, p.dtype, p.pass, p.batch, p.channels, p.height, p.width, p.bias, p.blur, p.slope, p.gain,
            p.clamp, p.rows, p.sums, p.signs);
  }
  void read(PackParams& p) { (*this)(p.packed, p.differs, p.tensors); }
  void read(Moments& m) { (*this)(m.step, m.beta1, m.beta2, m.beta3, m.eps, m.decay, m.bias_correction, m.decoupled); }
  void read(Trust& t) { (*this)(t.lr, t.parameter_norms, t.update_norms); }
  void read(ScaleRule& r) { (*this)(r.scale); }
  void read(AxpbyRule& r) { (*this)(r.a, r.b, r.check_x, r.check_y); }
  void read(NormRule& r) { (*this)(r.before, r.after, r.largest); }
  void read(SgdRule& r) {
    (*this)(r.lr, r.scale, r.decay, r.momentum, r.dampening, r.nesterov, r.first_run, r.decay_last, r.round_step);
  }
  void read(AdamRule& r) { (*this)(r.lr, r.scale, r.write_gradient, r.moments, r.maximize, r.follow_parameter); }
  void read(AmsGradRule& r) { read(static_cast<AdamRule&>(r)); }
  void read(AdagradRule& r) { (*this)(r.lr, r.eps, r.decay, r.decoupled, r.maximize); }
  void read(NovoGradRule& r) { (*this)(r.lr, r.norms, r.moments); }
  void read(LambRule& r) { (*this)(r.scale, r.gradient_norm, r.max_norm, r.decays, r.moments); }
  void read(TrustRule& r) { (*this)(r.trust); }
  void read(LambFinishRule& r) { (*this)(r.trust, r.moments); }
  template <class Rule>
  void read(MultiTensorParams<Rule>& p) {
    (*this)(p.tensors, p.flag, p.skip, p.norms, p.workspace, p.rule);
  }

  PyObject* tuple_;
  Recording* recording_;
  Py_ssize_t next_ = 0;
  bool failed_ = false;
};

}  // namespace fusedops
