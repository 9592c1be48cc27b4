"""NCSN++ as critically damped Langevin diffusion has it."""

from __future__ import annotations

from torch import Tensor

from fusedops._compat import without_autocast
from fusedops.networks.families.ncsnpp import plain


class NCSNpp(plain.UNet):
    def __init__(self, options: plain.Options) -> None:
        super().__init__(options)
        self.n_channels, self.n_resblocks = self.nf, self.num_res_blocks

    def forward(self, input: Tensor, t: Tensor) -> Tensor:
        modules = iter(self.all_modules)
        with without_autocast(t):
            temb = plain.embedding(self, modules, t)
        return plain.through_unet(self, modules, input, [temb])
