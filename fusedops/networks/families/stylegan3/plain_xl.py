"""The input as StyleGAN-XL has it."""

from __future__ import annotations

from torch import Tensor

from fusedops.networks.families.stylegan3 import plain


class SynthesisInput(plain.SynthesisInput):
    def forward(self, w: Tensor) -> Tensor:
        return plain.SynthesisInput.forward(self, w).contiguous()
