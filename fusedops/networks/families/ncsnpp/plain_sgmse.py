"""NCSN++ for speech enhancement. It takes two complex spectrograms, and gives one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from fusedops.networks.families.ncsnpp import plain


class _Network(plain.UNet):
    def __init__(self, options: plain.Options) -> None:
        super().__init__(options._replace(planes=4))
        self.centered, self.scale_by_sigma, self.output_layer = True, True, nn.Conv2d(4, 2, 1)


def _planes(network: Any, pair: Tensor, time: Tensor, is_centered: bool) -> Tensor:
    x, modules = torch.view_as_real(pair).movedim(4, 2).flatten(1, 2).contiguous(), iter(network.all_modules)
    temb = plain.embedding(network, modules, time)
    return plain.through_unet(network, modules, x if is_centered else 2 * x - 1, [temb], axis=-2)


def _over_sigma(network: Any, y: Tensor, sigmas: Tensor) -> Tensor:
    return y / sigmas[:, None, None, None] if network.scale_by_sigma else y


class NCSNpp(_Network):
    def forward(self, x: Tensor, time_cond: Tensor) -> Tensor:
        y = self.output_layer(_over_sigma(self, _planes(self, x, time_cond, self.centered), time_cond))
        return torch.complex(y[:, 0], y[:, 1])[:, None]


class NCSNpp_48k(_Network):
    def forward(self, x: Tensor, time_cond: Tensor) -> Tensor:
        y = _over_sigma(self, self.output_layer(_planes(self, x, time_cond, self.centered)), time_cond)
        return torch.complex(y[:, 0], y[:, 1])[:, None]


class NCSNpp_v2(_Network):
    def forward(self, x: Tensor, y: Tensor, t: Tensor) -> Tensor:
        parts = self.output_layer(_planes(self, torch.cat([x, y], 1), t, True))
        return torch.complex(parts[:, 0], parts[:, 1])[:, None]
