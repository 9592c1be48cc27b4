"""A convolution between an upsampling and a downsampling.

The filter and the weights are both shift-invariant, so they commute. Each case below picks the order in which the
convolution multiplies no inserted zero and computes no discarded pixel.
"""

from __future__ import annotations

from torch import Tensor
from torch.nn import functional

from fusedops.ops.arguments import ArgumentError, IntOrInts, check_image, check_input, parse_factor, parse_padding
from fusedops.ops.filters import downsampling_padding, upsampling_padding
from fusedops.ops.upfirdn2d import upfirdn2d


def _check_weights(x: Tensor, w: Tensor, groups: int) -> None:
    check_input(w, "w")
    if w.dim() != 4 or groups < 1 or w.shape[1] * groups != x.shape[1] or w.shape[0] % groups:
        raise ArgumentError(
            f"w must have the shape [out_channels, {x.shape[1]} / groups, height, width] with out_channels a multiple "
            f"of groups, got {list(w.shape)} and groups={groups}."
        )


def conv2d_resample(
    x: Tensor,
    w: Tensor,
    f: Tensor | None = None,
    up: int = 1,
    down: int = 1,
    padding: IntOrInts = 0,
    groups: int = 1,
    flip_weight: bool = True,
    flip_filter: bool = False,
) -> Tensor:
    """Upsample x with the filter `f`, apply the weights `w` [O, C / groups, height, width], and downsample with `f`.

    `padding` is applied once, in upsampled pixels. `flip_weight=True` correlates, as torch's conv2d does.
    """
    check_image(x)
    _check_weights(x, w, groups)
    up, down = parse_factor(up, "up"), parse_factor(down, "down")
    pad = list(parse_padding(padding))
    if up > 1:
        pad = upsampling_padding(f, up, pad)
    if down > 1:
        pad = downsampling_padding(f, down, pad)
    left, right, top, bottom = pad
    outputs, inputs, height, width = w.shape
    pointwise = height == width == 1

    def weights(correlate: bool) -> Tensor:
        return w if pointwise or correlate == bool(flip_weight) else w.flip([2, 3])

    if up == 1 and down == 1:
        if left == right >= 0 and top == bottom >= 0:
            return functional.conv2d(x, weights(True), padding=(top, left), groups=groups)
        return functional.conv2d(upfirdn2d(x, None, padding=pad), weights(True), groups=groups)
    if up == 1:
        x = upfirdn2d(x, f, 1, down if pointwise else 1, pad, flip_filter)
        return functional.conv2d(x, weights(True), stride=1 if pointwise else down, groups=groups)

    if pointwise:
        x = upfirdn2d(functional.conv2d(x, w, groups=groups), f, up, 1, pad, flip_filter, up**2)
    else:
        # A transposed convolution inserts the zeros itself, and pads by the weights' size less one on every side.
        transposed = weights(False).reshape(groups, outputs // groups, inputs, height, width).transpose(1, 2)
        transposed = transposed.reshape(groups * inputs, outputs // groups, height, width)
        x = functional.conv_transpose2d(x, transposed, stride=up, groups=groups)
        remaining = [left - (width - 1), right + up - width, top - (height - 1), bottom + up - height]
        x = upfirdn2d(x, f, 1, 1, remaining, flip_filter, up**2)
    return x if down == 1 else upfirdn2d(x, f, 1, down, 0, flip_filter)
