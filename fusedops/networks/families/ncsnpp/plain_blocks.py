"""The layers of NCSN++ in plain PyTorch."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from fusedops.networks.families.shared import plain_ops


def norm_for(width: int, affine: bool = True) -> nn.GroupNorm:
    return nn.GroupNorm(min(width // 4, 32), width, eps=1e-6, affine=affine)


def joined(x: Tensor, h: Tensor, rescale: bool) -> Tensor:
    return (x + h) / math.sqrt(2) if rescale else x + h


def _filter(taps: Sequence[float], x: Tensor) -> Tensor:
    row = torch.tensor(taps, dtype=torch.float32, device=x.device)
    return row[:, None] * row / row.sum() ** 2


def _resampled(layer: Any, x: Tensor, is_up: bool) -> Tensor:
    if layer.fir:
        resample = plain_ops.upsample2d if is_up else plain_ops.downsample2d
        return resample(x, _filter(layer.fir_kernel, x)).contiguous()
    return x.repeat_interleave(2, 2).repeat_interleave(2, 3) if is_up else functional.avg_pool2d(x, 2)


class GaussianFourierProjection(nn.Module):
    def __init__(self, width: int, scale: float = 16) -> None:
        super().__init__()
        self.W = nn.Parameter(scale * torch.randn(width), requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        angles = 2 * math.pi * x[:, None] * self.W
        return torch.cat([angles.sin(), angles.cos()], 1)


class NIN(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.W, self.b = nn.Parameter(torch.randn(width, width) / width**0.5), nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x.movedim(1, 3), self.W.t(), self.b).movedim(3, 1)


class AttnBlockpp(nn.Module):
    def __init__(self, width: int, skip_rescale: bool) -> None:
        super().__init__()
        self.GroupNorm_0, self.skip_rescale = norm_for(width), skip_rescale
        self.NIN_0, self.NIN_1, self.NIN_2, self.NIN_3 = (NIN(width) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        h = self.GroupNorm_0(x)
        queries, keys, values = self.NIN_0(h).flatten(2), self.NIN_1(h).flatten(2), self.NIN_2(h).flatten(2)
        shares = torch.softmax(keys.transpose(1, 2) @ queries / math.sqrt(x.shape[1]), 1)
        return joined(x, self.NIN_3((values @ shares).view(x.shape)), self.skip_rescale)


class Combine(nn.Module):
    def __init__(self, planes: int, width: int, method: str) -> None:
        super().__init__()
        self.Conv_0, self.method = nn.Conv2d(planes, width, 1), method

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        h: Tensor = self.Conv_0(x)
        return torch.cat([h, y], 1) if self.method == "cat" else h + y


class Conv2d(nn.Module):
    """A blur, and a convolution with the stride 2."""

    def __init__(self, inputs: int, outputs: int, resample_kernel: Sequence[float]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, 3, 3) / (9 * inputs) ** 0.5)
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.up, self.down, self.use_bias, self.resample_kernel = False, True, True, resample_kernel

    def forward(self, x: Tensor) -> Tensor:
        taps = len(self.resample_kernel)
        blurred = plain_ops.upfirdn2d(x, _filter(self.resample_kernel, x), pad=((taps + 1) // 2, taps // 2))
        return functional.conv2d(blurred.contiguous(), self.weight, self.bias, 2)


class Upsample(nn.Module):
    def __init__(self, fir_kernel: Sequence[float] | None) -> None:
        super().__init__()
        self.fir, self.fir_kernel, self.with_conv = bool(fir_kernel), fir_kernel, False

    def forward(self, x: Tensor) -> Tensor:
        return _resampled(self, x, is_up=True)


class Downsample(nn.Module):
    def __init__(self, fir_kernel: Sequence[float] | None, widths: tuple[int, int] | None = None) -> None:
        super().__init__()
        self.fir, self.fir_kernel, self.with_conv = bool(fir_kernel), fir_kernel, bool(widths)
        if widths and fir_kernel:
            self.Conv2d_0 = Conv2d(*widths, fir_kernel)
        elif widths:
            self.Conv_0 = nn.Conv2d(*widths, 3, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        if not self.with_conv:
            return _resampled(self, x, is_up=False)
        y: Tensor = self.Conv2d_0(x) if self.fir else self.Conv_0(functional.pad(x, (0, 1, 0, 1)))
        return y


class AdaptiveGroupNorm(nn.Module):
    def __init__(self, width: int, latent_width: int) -> None:
        super().__init__()
        self.norm, self.style = norm_for(width, affine=False), nn.Linear(latent_width, 2 * width)

    def forward(self, input: Tensor, style: Tensor) -> Tensor:
        weight, bias = self.style(style)[:, :, None, None].chunk(2, 1)
        y: Tensor = self.norm(input) * weight + bias
        return y


class BlockStyle(NamedTuple):
    """What a network's residual blocks share."""

    act: nn.Module
    embedding_width: int
    dropout: float
    fir_kernel: Sequence[float] | None
    skip_rescale: bool


class _Block(nn.Module):
    adaptive_norms = 0

    def __init__(self, style: BlockStyle, in_ch: int, out_ch: int, up: bool = False, down: bool = False) -> None:
        super().__init__()
        self.in_ch, self.out_ch, self.up, self.down, self.act = in_ch, out_ch, up, down, style.act
        self.fir, self.fir_kernel, self.skip_rescale = bool(style.fir_kernel), style.fir_kernel, style.skip_rescale
        self.GroupNorm_0, self.GroupNorm_1 = (
            AdaptiveGroupNorm(width, style.embedding_width) if index < self.adaptive_norms else norm_for(width)
            for index, width in enumerate((in_ch, out_ch))
        )
        self.Conv_0, self.Conv_1 = nn.Conv2d(in_ch, out_ch, 3, padding=1), nn.Conv2d(out_ch, out_ch, 3, padding=1)
        self.Dense_0, self.Dropout_0 = nn.Linear(style.embedding_width, out_ch), nn.Dropout(style.dropout)
        if in_ch != out_ch or up or down:
            self.Conv_2 = nn.Conv2d(in_ch, out_ch, 1)


def _residual(
    block: Any, x: Tensor, temb: Tensor | None, first: Sequence[Any] = (), second: Sequence[Any] = ()
) -> Tensor:
    """`first` and `second` are the norms' further arguments."""
    h = block.act(block.GroupNorm_0(x, *first))
    if block.up or block.down:
        x, h = _resampled(block, x, block.up), _resampled(block, h, block.up)
    h = block.Conv_0(h)
    if temb is not None:
        h = h + block.Dense_0(block.act(temb))[:, :, None, None]
    h = block.Conv_1(block.Dropout_0(block.act(block.GroupNorm_1(h, *second))))
    if block.in_ch != block.out_ch or block.up or block.down:
        x = block.Conv_2(x)
    return joined(x, h, block.skip_rescale)


class ResnetBlockBigGANpp(_Block):
    def forward(self, x: Tensor, temb: Tensor | None = None) -> Tensor:
        return _residual(self, x, temb)


class ResnetBlockBigGANpp_Adagn(_Block):
    adaptive_norms = 2

    def forward(self, x: Tensor, temb: Tensor | None = None, zemb: Tensor | None = None) -> Tensor:
        return _residual(self, x, temb, [zemb], [zemb])


class ResnetBlockBigGANpp_Adagn_one(_Block):
    adaptive_norms = 1

    def forward(self, x: Tensor, temb: Tensor | None = None, zemb: Tensor | None = None) -> Tensor:
        return _residual(self, x, temb, [zemb])
