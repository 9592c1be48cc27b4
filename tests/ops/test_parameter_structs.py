"""A launcher's parameter struct is declared in a header, read by csrc/binding/reader.h and filled in by Python.

The header is the authority. These tests fail when the reader or Python has the fields in another order.
"""

import re
from pathlib import Path

import pytest
import torch

from fusedops import _native
from fusedops.ops import (
    bias_act,
    filtered_lrelu,
    group_norm,
    layer_norm,
    modulated_conv2d,
    scaled_conv,
    signs,
    softmax,
    styled_act,
    upfirdn2d,
)
from fusedops.ops.multi_tensor import apply, rules
from fusedops.ops.packing import Packed
from fusedops.ops.training import modulate as trained_modulate
from fusedops.ops.training import residual_block
from fusedops.ops.training import styled_act as trained_pass
from tests.helpers import needs_torch

CSRC = Path(__file__).resolve().parents[2] / "csrc"
HEADERS = [CSRC / "common/types.h", *(file for file in CSRC.glob("*/*.h") if file.stem == file.parent.name)]
SINGLE_VALUES = ("Scalar", "TensorLists")  # The reader makes each from one Python object.


def declared():
    """For each struct of the launchers' headers, the type and name of its fields in order."""
    text = "".join(re.sub(r"//.*", "", file.read_text()) for file in HEADERS)
    structs = {}
    for name, body in re.findall(r"^struct (\w+) \{(.*?)^\};", text, re.DOTALL | re.MULTILINE):
        lines = re.findall(r"^ *(?:const )?(\w+)[ *]+([\w, *]+);", body, re.MULTILINE)
        structs[name] = [(kind, field) for kind, fields in lines for field in re.findall(r"\w+", fields)]
    return {**structs, **{name: structs[base] for name, base in re.findall(r"struct (\w+) : (\w+) \{\};", text)}}


STRUCTS = declared()


def flattened(struct, prefix=""):
    for kind, field in STRUCTS[struct]:
        nested = kind in STRUCTS and kind not in SINGLE_VALUES
        yield from flattened(kind, f"{prefix}{field}.") if nested else [prefix + field]


def test_the_reader_takes_every_field_in_the_headers_order():
    text = (CSRC / "binding" / "reader.h").read_text()
    found = re.findall(r"void read\((\w+)(?:<Rule>)?& \w\) \{\s*\(\*this\)\((.*?)\);", text, re.DOTALL)
    read = {struct: re.findall(r"\w\.(\w+)", fields) for struct, fields in found}
    wanted = {name: [field for _, field in fields] for name, fields in STRUCTS.items() if name not in SINGLE_VALUES}
    assert {**read, "AmsGradRule": read["AdamRule"]} == wanted


@pytest.mark.parametrize("kind", [*rules.SIGNATURES, rules.Moments], ids=lambda kind: kind.__name__)
def test_a_rule_has_the_fields_of_its_struct(kind):
    struct = kind.__name__ + ("" if kind in (rules.Moments, rules.Trust) else "Rule")
    assert list(kind._fields) == [field for _, field in STRUCTS[struct]]


@pytest.fixture
def check(machine, monkeypatch):
    """Asserts that the last launch gave each field of `struct` its value in `want`, and returns nothing else."""
    machine.install(monkeypatch)
    launches = []
    monkeypatch.setattr(_native, "listeners", [lambda name, fields: launches.append(fields)])

    def comparable(value):
        return ("tensor", value.data_ptr()) if isinstance(value, torch.Tensor) else value

    def check(struct, want, unchecked=()):
        names = list(flattened(struct))
        assert len(launches[-1]) >= len(names)
        got = {name: comparable(value) for name, value in zip(names, launches[-1]) if name not in unchecked}
        assert got == {name: comparable(value) for name, value in want.items()}

    return check


def image(name, x):
    sizes = {f"{name}.size.{axis}": size for axis, size in zip("nchw", x.shape)}
    return {f"{name}.data": x, **sizes, **{f"{name}.stride.{axis}": step for axis, step in zip("nchw", x.stride())}}


def taps(name, f):
    strides = (0, f.stride(0)) if f.dim() == 1 else f.stride()
    values = f, f.dtype is torch.float32, f.dim() == 1, f.shape[0], f.shape[-1], *strides
    fields = "data", "is_float32", "separable", "height", "width", "stride_y", "stride_x"
    return {f"{name}.{field}": value for field, value in zip(fields, values)}


def arrays(**tensors):
    fields = ((name, tensor, _native.DTYPES[tensor.dtype]) for name, tensor in tensors.items())
    return {key: value for name, t, dtype in fields for key, value in ((f"{name}.data", t), (f"{name}.dtype", dtype))}


def test_bias_act(check):
    x, ref, dy = torch.randn(3, 2, 3, 5).half()
    b, formula = torch.randn(3), bias_act.Formula(4, 2, False, 0.25, 0.5, 1.5, 2.5, True)
    y, sums = bias_act.evaluate(x, ref, dy, b, 1, torch.float16, formula)
    want = {"y": y, "x": x, "ref": ref, "dy": dy, "bias": b, "bias_is_float32": True, "processors": 132}
    want.update({"sums": sums, "sums_are_float32": False, "shape.dtype": 0, "shape.count": 30, "shape.channels": 3})
    want.update({"shape.step": 5, **{f"formula.{name}": value for name, value in formula._asdict().items()}})
    check("BiasActParams", want, ["workspace"])


def test_upfirdn2d(check):
    x, f = torch.randn(2, 3, 9, 11), torch.randn(4, 5)
    y = upfirdn2d.evaluate(x, f, upfirdn2d.Resampling(2, 3, 4, 5, 6, 0, 7, 0, True, 1.5))
    want = {"dtype": 2, **image("y", y), **image("x", x), **taps("filter", f), "flip": True, "gain": 1.5}
    want.update(up_x=2, up_y=3, down_x=4, down_y=5, pad_x=6, pad_y=7, processors=132)
    check("Upfirdn2dParams", want)


@pytest.mark.parametrize(("flip", "keep_nan"), [(True, False), (False, False)])
def test_filtered_lrelu(check, flip, keep_nan):
    x, fu, fd, b = torch.randn(2, 3, 9, 11), torch.randn(8), torch.randn(5, 6), torch.randn(3)
    states = signs.allocate(x, 40, 70).zero_()
    settings = filtered_lrelu.Settings(4, 2, 6, 0, 7, 0, 8, 9, 1.5, 0.25, 2.5, flip, keep_nan)
    y, _ = filtered_lrelu.evaluate(x, fu, fd, b, states, False, settings)
    want = {"dtype": 2, **image("y", y), **image("x", x), **taps("up_filter", fu), **taps("down_filter", fd)}
    want.update({"signs.cells": states, "signs.mode": 2, "signs.blocks_y": 3, "signs.blocks_x": 5})
    want.update({"signs.offset_x": 8, "signs.offset_y": 9, "bias": b, "bias_is_float32": True, "up": 4, "down": 2})
    want.update(pad_x=6, pad_y=7, flip=flip, gain=1.5, slope=0.25, clamp=2.5, keep_nan=keep_nan)
    check("FilteredLreluParams", {**want, "tensor_cores": True, "processors": 132})


def test_layer_norm(check):
    x, w, b = torch.randn(3, 5).half(), torch.randn(5), torch.randn(5).bfloat16()
    y, mean, invvar = layer_norm.forward(x, w, b, x.dtype, layer_norm.Settings(5, 0.25, False))
    shared = {"shape.rows": 3, "shape.width": 5, "shape.is_float64": False, "eps": 0.25, "invvar": invvar}
    check("LayerNormParams", {**arrays(y=y, x=x, weight=w, bias=b), "mean": mean, **shared})
    for rms, given in ((False, mean), (True, None)):
        dx, dw, db = layer_norm.backward(y, x, given, invvar, w, b, layer_norm.Settings(5, 0.25, rms))
        want = {**arrays(dx=dx, d_weight=dw, d_bias=db, dy=y, z=x, weight=w, bias=b), **shared}
        check("LayerNormBackwardParams", {**want, "mean": given, "rms": rms, "z_is_output": False}, ["workspace"])


def tables(**tensors):
    fields = {}
    for name, t in tensors.items():
        values = t, _native.DTYPES[t.dtype], t.stride(0) if t.dim() == 2 else 0, t.stride(-1)
        fields.update(zip((f"{name}.{part}" for part in ("data", "dtype", "image_stride", "channel_stride")), values))
    return fields


def test_group_norm(check):
    x, dy = (torch.randn(2, 12, 5, 7).contiguous(memory_format=torch.channels_last).half() for _ in range(2))
    scale, weight, gain, offset, bias = *torch.randn(3, 12), torch.randn(2, 24)[:, ::2], torch.randn(12).half()
    mask, statistics, sums, y, dx = x > 0, torch.empty(2, 3, 2), torch.empty(2, 2, 12), x.clone(), x.float()
    given = group_norm.Input(x, weight, bias, group_norm.Settings(3, 0.25, 9, 0.5), scale, offset, mask, 1.5)
    norm = {"x": x, **tables(scale=scale, offset=offset, weight=weight, bias=bias), "mask": mask, "activation": 9}
    shape = {
        "dtype": 0,
        "batch": 2,
        "channels": 12,
        "pixels": 35,
        "groups": 3,
        "channels_last": True,
        "processors": 132,
    }
    norm.update({"alpha": 0.5, "eps": 0.25, "keep": 1.5, **{f"shape.{name}": value for name, value in shape.items()}})
    shared = {"statistics": statistics, "workspace": None, **{f"norm.{name}": value for name, value in norm.items()}}
    group_norm.normalize_into(y, statistics, given, gain)
    check("GroupNormParams", {"y": y, "y_dtype": 0, **tables(gain=gain), **shared})
    group_norm.differentiate_into(dx, sums, dy, statistics, given, (gain, offset))
    want = {"du": dx, "sums": sums, "dy": dy, "du_dtype": 2, "dy_dtype": 0, **shared}
    check("GroupNormBackwardParams", {**want, **tables(dy_scale=gain, dy_image_scale=offset)})


def test_scaled_conv(check):
    w, (first, second) = torch.randn(8, 16, 3, 3), torch.randn(2, 16)
    weights, scales, gains = scaled_conv._scaled(w, (first, second), 0.5)
    want = {"scaled": weights, "scales": scales, "gains": gains, "w": w, "first": first, "second": second}
    want.update(outputs=8, inputs=16, transposed=False, input_limit=0.5, weight_limit=32 / 12)
    check("ScaleWeightsParams", want)
    x, residual, tail = (torch.randn(2, n, 3, 5).contiguous(memory_format=torch.channels_last) for n in (16, 16, 8))
    x = x.half()
    y = scaled_conv.combine(scaled_conv.Features(x, x, first, second), residual, 1.5, tail)
    want = {"y": y, "x": x, "residual": residual, "y_dtype": 2, "x_dtype": 0, "residual_dtype": 2, "tail": tail}
    want.update(
        scale=first, image_scale=None, offset=second, batch=2, pixels=15, channels=16, tail_channels=8, gain=1.5
    )
    check("CombineParams", want)


def test_softmax(check):
    x, dy = torch.randn(2, 2, 3, 4, 5).bfloat16()
    x, dy, mask, settings = x.clone(), dy.clone(), torch.zeros(1, 1, 4, 5).bool(), softmax.Settings(0.25, False)
    sizes = {"dtype": 1, "batch": 2, "heads": 3, "queries": 4, "keys": 5, **settings._asdict()}
    scores = {f"scores.{name}": value for name, value in sizes.items()}
    y = softmax.forward(x, mask, settings)
    check("SoftmaxParams", {"y": y, "x": x, "mask": mask, "mask_is_shared": True, **scores})
    check("SoftmaxBackwardParams", {"dx": softmax.backward(dy, y, settings), "dy": dy, "y": y, **scores})


def test_styled_act(check):
    x, noise, skip = torch.randn(2, 16, 4, 6).half(), torch.randn(2, 1, 4, 6), torch.randn(2, 3, 4, 6)
    scales, styles, strength, bias = torch.randn(2, 17), torch.randn(2, 18), torch.randn(()), torch.randn(13)
    act = styled_act.Activation(13, scales, None, noise, strength, bias, 0.25, 1.5, 2.5, False)
    rgb = styled_act.ToRgb(torch.randn(3, 13), torch.randn(2, 13), 0.5, torch.randn(3), 3.5, skip)
    y, picture = styled_act.evaluate(x, act, styled_act.Output(torch.float32, 24, True, styles), rgb)
    want = {**arrays(y=y, x=x), "y.channels": 24, "y.channels_last": True, "x.channels": 16, "x.channels_last": False}
    want.update(batch=2, channels=13, height=4, width=6, blur=None, noise_strength=strength, bias=bias)
    want.update(slope=0.25, gain=1.5, clamp=2.5, keep_nan=False)
    for name, rows in {"scales": scales, "styles": styles, "noise": noise}.items():
        want.update({f"{name}.data": rows, f"{name}.pitch": rows.stride(0)})
    want.update({f"rgb.{name}": value for name, value in {**rgb._asdict(), "image": picture, "planes": 3}.items()})
    check("StyledActParams", want)


def test_modulate(check):
    m = modulated_conv2d.Modulation(torch.randn(5, 20, 3, 3), torch.randn(2, 20), False, 0.5, 0.25, 1.5, torch.ones(()))
    made = modulated_conv2d.share(m, torch.bfloat16)
    want = {**m._asdict(), "weights": made.weights, "dtype": 1, "scales": made.scales, "unit_styles": made.styles}
    want.update(batch=2, outputs=5, inputs=20, size=3, padded_outputs=8, padded_inputs=32, arrangement=0)
    check("ModulateParams", want)


@needs_torch(2, 0)
def test_the_backward_passes_of_the_modulated_ops(check):
    def forward(struct):
        return [f"forward.{name}" for name in flattened(struct)]

    x, noise = torch.randn(1, 40, 32, 24, requires_grad=True), torch.randn(1, 1, 32, 24, requires_grad=True)
    y, _ = trained_pass.evaluate(x, styled_act.Activation(40, noise=noise), styled_act.Output(x.dtype, 40))
    dx, _ = torch.autograd.grad(y, [x, noise], y)
    check(
        "StyledActBackwardParams", {"dx": dx, "parts": 3, "slices": 2}, ["sums", "d_noise", *forward("StyledActParams")]
    )
    y, _ = trained_pass.evaluate(x, styled_act.Activation(40), styled_act.Output(x.dtype, 40))
    dy, ddx = torch.randn_like(y, requires_grad=True), torch.randn_like(x)
    found = torch.autograd.grad(torch.autograd.grad(y, x, dy, create_graph=True), [x, dy], ddx)
    want = {"for_x": found[0], "for_dy": found[1], "for_image": None, "ddx": ddx, "parts": 3, "slices": 2}
    check("StyledActSecondParams", want, ["sums", "table", *forward("StyledActParams")])
    operands = [torch.randn(shape, requires_grad=True) for shape in ((5, 20, 3, 3), (2, 20))]
    made = trained_modulate.share(modulated_conv2d.Modulation(*operands), torch.float32)
    want = dict(zip(("d_weight", "d_styles"), torch.autograd.grad(made, operands, made)))
    check("ModulateBackwardParams", want, ["squares", "pull", *forward("ModulateParams")])


def test_residual_block(check):
    (x, other), bias = (torch.randn(2, 3, 5, 8).half().permute(0, 3, 1, 2) for _ in range(2)), torch.randn(8)
    y = residual_block.activate_and_add(x, bias, other, residual_block.Leak(0.25, 1.5, 2.5))
    want = {"y": y, "x": x, "other": other, "dtype": 0, "pass": 2, "bias": bias, "blur": None, "sums": None}
    want.update(batch=2, channels=8, height=3, width=5, slope=0.25, gain=1.5, clamp=2.5, rows=4, signs=None)
    check("ResidualBlockParams", want)


@needs_torch(2, 0)
def test_pack(check):
    packed, differs = Packed([torch.ones(3)]), torch.tensor(False)
    packed.compare(differs)
    check("PackParams", {"packed": packed.bits, "differs": differs}, ["tensors"])


def test_multi_tensor(check):
    flag, skip = torch.zeros(2, 1, dtype=torch.int32)
    norms = apply(rules.Norm(), [[torch.ones(3)]], flag, skip)
    check("MultiTensorParams", {"flag": flag, "skip": skip, "norms": norms}, ["tensors", "workspace", "rule"])
