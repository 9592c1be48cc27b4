"""The shared weights, styles and scales of a modulated convolution, with a backward pass of two small kernels."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from fusedops import _native
from fusedops.ops import modulated_conv2d
from fusedops.ops.modulated_conv2d import Arrangement, Modulation, Shared
from fusedops.ops.routes import needs_gradient, reaches_kernel
from fusedops.ops.training.gradients import Differentiable, Tensors


def _gradient(m: Modulation, dtype: torch.dtype, wanted: Sequence[bool], gradients: Tensors) -> Tensors:
    layouts = (torch.channels_last, torch.contiguous_format, torch.contiguous_format)
    given = [None if t is None else t.contiguous(memory_format=layout) for t, layout in zip(gradients, layouts)]
    outputs, inputs, _, _ = m.weight.shape
    d_weight, d_styles = torch.empty_like(m.weight) if wanted[0] else None, torch.empty_like(m.styles)
    scratch = m.styles.new_empty((outputs, inputs)), m.styles.new_empty((len(m.styles), outputs))
    forward = modulated_conv2d.fields(m, given, dtype, modulated_conv2d.padded_sizes(m), Arrangement.SHARED)
    _native.launch("modulate_backward", m.weight, d_styles, d_weight, *scratch, *forward)
    return d_weight, d_styles if wanted[1] else None, None


def share(m: Modulation, dtype: torch.dtype) -> Shared:
    """As `modulated_conv2d.share`."""
    if not (needs_gradient(m) and reaches_kernel(m) and modulated_conv2d.fits(m)) or needs_gradient([m.input_gain]):
        return modulated_conv2d.share(m, dtype)
    numbers = m[2:-1]

    def compute(weight: Tensor, styles: Tensor, input_gain: Tensor | None) -> Tensors:
        """Autograd is off in the forward pass, which makes this the kernel, and on when it runs as the reference."""
        return tuple(modulated_conv2d.share(Modulation(weight, styles, *numbers, input_gain), dtype))

    def gradient(saved: Any, wanted: Sequence[bool], gradients: Tensors) -> Tensors:
        return _gradient(Modulation(saved[0], saved[1], *numbers, saved[2]), dtype, wanted, gradients)

    made: Any = Differentiable(compute, compute, gradient)(m.weight, m.styles, m.input_gain)
    # Otherwise the convolution would compute a gradient for frozen weights.
    return Shared(made[0] if m.weight.requires_grad else made[0].detach(), *made[1:])
