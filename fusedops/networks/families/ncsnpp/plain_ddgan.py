"""NCSN++ as the generator of a denoising diffusion GAN, whose norms take a latent."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Callable

from torch import Tensor, nn

from fusedops.networks.families.ncsnpp import plain, plain_blocks
from fusedops.networks.families.rosinality.plain import PixelNorm


class NCSNpp(plain.UNet):
    def __init__(
        self,
        options: plain.Options,
        latent_width: int,
        block: Callable[..., nn.Module] = plain_blocks.ResnetBlockBigGANpp_Adagn,
    ) -> None:
        super().__init__(options, block)
        self.config, self.not_use_tanh = SimpleNamespace(centered=True), False
        self.z_transform = nn.Sequential(PixelNorm(), nn.Linear(latent_width, 4 * self.nf), self.act)

    def forward(self, x: Tensor, time_cond: Tensor, z: Tensor) -> Tensor:
        modules = iter(self.all_modules)
        embeddings = plain.embedding(self, modules, time_cond), self.z_transform(z)
        y = plain.through_unet(self, modules, x if self.config.centered else 2 * x - 1, embeddings)
        return y if self.not_use_tanh else y.tanh()
