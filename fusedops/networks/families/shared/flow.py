"""Carries feature maps from one fused layer to the next, so that all between two convolutions is one pass."""

from __future__ import annotations

import contextlib
from typing import Any, ContextManager, NamedTuple

import torch
from torch import Tensor

from fusedops.networks import modes
from fusedops.networks.steps import Deferred, is_contiguous
from fusedops.ops import modulated_conv2d, styled_act
from fusedops.ops.modulated_conv2d import Modulation
from fusedops.ops.styled_act import Activation, Output, ToRgb
from fusedops.ops.training import convolution as plain
from fusedops.ops.training import modulate as trained_modulate
from fusedops.ops.training import styled_act as trained_pass
from fusedops.ops.upfirdn2d import upfirdn2d

# For a method that normalises its weights and styles first, after which its own 1e-8 is negligible.
SCALE_FREE_EPS = 1e-30


class Convolution(NamedTuple):
    shared: modulated_conv2d.Shared
    channels: int
    padding: int
    blur: Tensor | None


def _convolve_plainly(
    x: Tensor, shared: modulated_conv2d.Shared, channels: int, padding: int, blur: Tensor | None
) -> tuple[Tensor, Activation]:
    """As `modulated_conv2d.convolve`, for weights in no special arrangement."""
    rules = modes.current().rules
    if blur is None:
        y = plain.conv2d(x, shared.weights, 1, padding, rules)
    else:
        y = upfirdn2d(plain.upsampling_conv2d(x, shared.weights, rules), blur, padding=1)
    return y, Activation(channels, shared.scales)


class Features(Deferred):
    """Feature maps whose last pass has not run, because it also prepares them for whatever comes next."""

    def __init__(self, x: Tensor, act: Activation, is_finished: bool = False) -> None:
        self.x, self.act, self.dtype = x, act, x.dtype
        self.shape = styled_act.result_shape(x, act)
        self.is_finished = is_finished  # Then x is contiguous, and only spare channels may have to be cut off.
        self.image: Image | None = None  # Its toRGB, which the pass also computes.

    def write(self, out: Output | None) -> Any:
        image, self.image = self.image, None
        evaluate = trained_pass.evaluate if modes.current().needs_grad else styled_act.evaluate
        y, rgb = evaluate(self.x, self.act, out, None if image is None else image.rgb)
        if image is not None:
            image.finished, image.source = rgb, None
        return y

    def tensor(self) -> Tensor:
        if not (self.is_finished and self.x.shape == self.shape):
            self.x, self.act = self.write(Output(self.dtype, self.shape[1])), Activation(self.shape[1])
            self.is_finished = True
        return self.x

    def prepare(self, m: Modulation, dtype: torch.dtype, padding: int, blur: Tensor | None) -> Convolution:
        if not modes.current().is_arranged(dtype):
            return Convolution(trained_modulate.share(m, dtype), m.weight.shape[0], padding, blur)
        arrangement = modulated_conv2d.arrangement_for(m, dtype, self.shape[3], padding, blur is not None)
        return Convolution(modulated_conv2d.share(m, dtype, arrangement), m.weight.shape[0], padding, blur)

    def _recomputing(self, written: Tensor, out: Output) -> ContextManager[object]:
        x, act = self.x, self.act

        def again() -> Any:
            return styled_act.evaluate(x, act, out)[0]

        return plain.recomputing(written, again, modes.current().rules)

    def convolve(self, convolution: Convolution, **act: Any) -> Features:
        """`act` are further fields of the result's Activation. These features cannot be used again."""
        out = modulated_conv2d.input_for(convolution.shared)
        x = self.write(out)
        # The pass keeps its own input, so keeping x too would take twice the memory of the author's layer.
        is_made_again = convolution.shared.weights.requires_grad and not self.is_finished
        saving = self._recomputing(x, out) if is_made_again else contextlib.nullcontext()
        del self.x  # The caller still refers to this object, and the convolution needs the memory.
        convolve = modulated_conv2d.convolve if modes.current().is_arranged(x.dtype) else _convolve_plainly
        with saving:
            y, pending = convolve(x, *convolution)
        return Features(y, pending._replace(**act))


class Image(Deferred):
    """The result of toRGB, which comes with the next pass over its features."""

    def __init__(self, source: Features, rgb: ToRgb) -> None:
        if source.image is not None:
            source.write(None)
        self.source: Features | None = source
        self.rgb = rgb
        self.finished: Tensor | None = None
        self.dtype, self.shape = torch.float32, (source.shape[0], rgb.weight.shape[0], *source.shape[2:])
        source.image = self

    def tensor(self) -> Tensor:
        if self.source is not None:
            self.source.write(None)
        assert self.finished is not None
        return self.finished


def features(x: Features | Tensor) -> Features:
    return x if isinstance(x, Features) else Features(x, Activation(x.shape[1]), True)


def is_input(x: object, weight: Tensor, *dtypes: torch.dtype) -> bool:
    """Whether x suits a weight [..., I, size, size], in layouts for which the author's results are contiguous."""
    if not (isinstance(x, Features) or (isinstance(x, Tensor) and x.dim() == 4 and is_contiguous(x))):
        return False
    return x.dtype in dtypes and x.shape[1] == weight.shape[-3] and 0 not in x.shape and is_weight(weight)


def is_weight(weight: Tensor) -> bool:
    return weight.dtype is torch.float32 and is_contiguous(weight) and weight.shape[-1] == weight.shape[-2]


def is_fast(weight: Tensor, dtype: torch.dtype) -> bool:
    return modulated_conv2d.has_tensor_cores(weight.device, dtype) or modes.current().rules.splits_float32


def is_to_rgb(weight: Tensor) -> bool:
    return weight.shape[-1] == 1 and weight.shape[-4] <= styled_act.MAX_PLANES


def modulated(x: Features | Tensor, m: Modulation, padding: int, blur: Tensor | None, noise: Tensor | None) -> Tensor:
    """A modulated convolution by itself, for a layer whose own method is unknown."""
    if is_to_rgb(m.weight) and not m.demodulate and not padding and noise is None and m.input_gain is None:
        return Image(features(x), ToRgb(m.weight.flatten(1), m.styles, m.weight_gain)).tensor().to(x.dtype)
    source = features(x)
    return source.convolve(source.prepare(m, x.dtype, padding, blur), noise=noise).tensor()
