"""The layers as StyleCLIP has them. Each also returns its styles, for editing in that space."""

from __future__ import annotations

from torch import Tensor

from fusedops.networks.families.rosinality import plain
from fusedops.networks.families.shared import plain_ops as ops


class ModulatedConv2d(plain.ModulatedConv2d):
    def forward(self, input: Tensor, style: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        styles = self.modulation(style)
        weights = ops.modulated(self.weight * self.scale, styles, self.demodulate)
        y = ops.convolve(input, weights, self.padding, self.upsample)
        return self.blur(y) if self.upsample else y, styles[:, None, :, None, None]


class StyledConv(plain.StyledConv):
    def forward(  # type: ignore[override]
        self, input: Tensor, style: Tensor, noise: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        y, styles = self.conv(input, style)
        return self.activate(self.noise(y, noise)), styles


class ToRGB(plain.ToRGB):
    def forward(  # type: ignore[override]
        self, input: Tensor, style: Tensor, skip: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        y, styles = self.conv(input, style)
        return y + self.bias if skip is None else y + self.bias + self.upsample(skip), styles
