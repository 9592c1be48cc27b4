"""Runs each op, forward and backward, against its reference in float64."""

from __future__ import annotations

import warnings
from typing import Any, Callable

import torch
from torch import Tensor

import fusedops
from fusedops import _native
from fusedops.diagnosis.facts import describe
from fusedops.networks import recognition
from fusedops.ops import softmax, styled_act
from fusedops.ops.routes import Way, route
from fusedops.ops.styled_act import Activation, Output
from fusedops.ops.training import styled_act as trained_pass

# Relative error in norm. A wrong kernel is off by about 1; rounding near a kink explains a few percent in 16 bits.
_LIMITS = {torch.float32: 1e-2, torch.float16: 1e-1}

# Launchers choose other kernels once a tensor fills the GPU, which is at up to 4,096 elements for each multiprocessor.
_SMALL = (2, 4, 30, 34)
_LARGE_PLANE = (16, 62, 68)


def _filter(x: Tensor, taps: int) -> Tensor:
    return fusedops.setup_filter(list(range(1, taps + 1)), x.device)


def _norm(x: Tensor, b: Tensor, impl: str) -> Tensor:
    return fusedops.layer_norm(x, x.shape[1:], b[:, None, None].expand(x.shape[1:]))


def _clipped(x: Tensor, b: Tensor, impl: str) -> Tensor:
    parameter = torch.nn.Parameter(torch.zeros_like(x))
    parameter.grad = x.detach().clone()
    fusedops.optim.clip_grad_norm_(parameter, 20)
    return x * parameter.grad


def _modulated(x: Tensor, b: Tensor, impl: str) -> Tensor:
    """Its kernels run only where no gradient is needed."""
    weight = torch.arange(9.0 * len(b) ** 2).sin().view(len(b), -1, 3, 3).to(x)
    y = fusedops.modulated_conv2d(x.detach(), weight, b.expand(x.shape[:2]), up=2, f=_filter(x, 4), impl=impl)
    return x * y[:, :, ::2, 1::2]


def _styled(x: Tensor, b: Tensor, impl: str) -> Tensor:
    """As in accelerated training, where its gradient has a kernel."""
    wide = b.to(torch.promote_types(b.dtype, torch.float32))
    act = Activation(len(b), wide.repeat(len(x), 1), bias=wide, slope=0.2, clamp=2)
    evaluate = styled_act.evaluate if recognition.switched_off(is_training=True) else trained_pass.evaluate
    y, _ = evaluate(x, act, Output(x.dtype, len(b)))
    assert y is not None
    return y


def _attended(x: Tensor, b: Tensor, impl: str) -> Tensor:
    """Its kernels take 16 bits, and Megatron calls the backward one itself."""
    scores, settings = x.detach().half(), softmax.Settings(0.5, False)
    y = softmax.forward(scores, None, settings)
    return x * (y.to(x) + softmax.backward(scores, y, settings).to(x))


_OPS: dict[str, Callable[[Tensor, Tensor, str], Tensor]] = {
    "bias_act": lambda x, b, impl: fusedops.bias_act(x, b, act="lrelu", clamp=2, impl=impl),
    "upfirdn2d": lambda x, b, impl: fusedops.upsample2d(x, _filter(x, 4), impl=impl),
    "filtered_lrelu": lambda x, b, impl: fusedops.filtered_lrelu(
        x, _filter(x, 12), _filter(x, 12)[:, None] * _filter(x, 12), b, 2, 2, [9, 8, 9, 8], clamp=2, impl=impl
    ),
    "modulated_conv2d": _modulated,
    "styled_act": _styled,
    "layer_norm": _norm,
    "group_norm": lambda x, b, impl: fusedops.group_norm(x, 2, b, b, act="swish"),
    "softmax": _attended,
    "multi_tensor": _clipped,
}
_WITH_CHANNELS_LAST = "bias_act", "upfirdn2d", "group_norm"  # These have other kernels for that layout.


def _large_batch(device: torch.device) -> int:
    return _native.processors(torch.empty(0, device=device)) // _LARGE_PLANE[0] + 1


def _error(op: Callable[[Tensor, Tensor, str], Tensor], device: torch.device, dtype: torch.dtype, size: str) -> float:
    generator = torch.Generator().manual_seed(0)
    shape = _SMALL if size == "small" else (_large_batch(device), *_LARGE_PLANE)
    x, b = (torch.randn(sizes, generator=generator).to(dtype) for sizes in (shape, shape[1:2]))
    x = x.contiguous(memory_format=torch.channels_last) if size == "large channels-last" else x
    results = []
    for place, precision, impl in ((device, dtype, "cuda"), (torch.device("cpu"), torch.float64, "ref")):
        leaf = x.to(place, precision).detach().requires_grad_()
        y = op(leaf, b.to(place, precision), impl)
        results.append([y.detach().cpu().double(), torch.autograd.grad(y, leaf, y.detach())[0].cpu().double()])
    return float(torch.stack([(got - want).norm() / want.norm() for got, want in zip(*results)]).max())


def _try(name: str, device: torch.device, dtype: torch.dtype, size: str) -> dict[str, Any]:
    row = {"op": name, "device": str(device), "dtype": str(dtype).partition(".")[2], "size": size}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The fallback's warning is reported as a fault.
            error = _error(_OPS[name], device, dtype, size)
            way, reason, _ = route([torch.empty(0, device=device)])
    except Exception as failure:
        return {**row, "ok": False, "detail": describe(failure)}
    detail = f"{'kernel' if way is Way.KERNEL else way.value}, error {error:.0e}"
    return {**row, "ok": error <= _LIMITS[dtype], "detail": detail, "reason": reason}


def _try_all(device: torch.device) -> list[dict[str, Any]]:
    rows = [_try(name, device, dtype, "small") for name in _OPS for dtype in _LIMITS]
    if any(row["detail"].startswith("kernel") for row in rows):  # Plain PyTorch takes one way for every size.
        rows += [_try(name, device, dtype, "large") for name in _OPS for dtype in _LIMITS]
        rows += [_try(name, device, torch.float16, "large channels-last") for name in _WITH_CHANNELS_LAST]
    return rows


def run() -> list[dict[str, Any]]:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count() * torch.cuda.is_available())]
    return [row for device in gpus or [torch.device("cpu")] for row in _try_all(device)]
