"""The step for each repository's own `forward`. They differ only before and after the U-Net."""

from __future__ import annotations

import math
from typing import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fusedops._compat import autocast_dtype, without_autocast
from fusedops.networks.families.ncsnpp import unet
from fusedops.networks.families.ncsnpp.layers import require
from fusedops.networks.twins import Twin

_LONGEST_PERIOD = 10_000


def _positional(time: Tensor, width: int) -> Tensor:
    require(time.dim() == 1)
    steps = torch.arange(width // 2, dtype=torch.float32, device=time.device)
    angles = time.float()[:, None] * torch.exp(steps * -(math.log(_LONGEST_PERIOD) / (width // 2 - 1)))
    waves = torch.cat([angles.sin(), angles.cos()], 1)
    return functional.pad(waves, (0, 1)) if width % 2 else waves


def _embedded(self: Twin, time: Tensor, width: int, is_conditional: bool) -> tuple[Tensor | None, list[Twin]]:
    """The time's embedding, and the modules that are left."""
    require(self.embedding_type in ("fourier", "positional"))
    modules = list(self.all_modules)
    waves = modules.pop(0)(time.log()) if self.embedding_type == "fourier" else _positional(time, width)
    if not is_conditional:
        return None, modules
    return modules[1](self.act(modules[0](waves))), modules[2:]


def _centered(x: Tensor, is_already: bool) -> Tensor:
    return x if is_already else 2 * x - 1


def _over_sigma(self: Twin, y: Tensor, time: Tensor, is_scaled: bool) -> Tensor:
    if not is_scaled:
        return y
    sigmas = time if self.embedding_type == "fourier" else self.sigmas.take(time.long())
    return y / sigmas.reshape(len(y), 1, 1, 1)


def score_sde(self: Twin, x: Tensor, time_cond: Tensor) -> Tensor:
    temb, modules = _embedded(self, time_cond, self.nf, self.conditional)
    y = unet.run(self, modules, unet.Shape(self.num_res_blocks), _centered(x, self.config.data.centered), temb)
    return _over_sigma(self, y, time_cond, self.config.model.scale_by_sigma)


def cld(self: Twin, input: Tensor, t: Tensor) -> Tensor:
    require(self.progressive == "none" or not autocast_dtype(t.device))  # Its upfirdn2d would give float32.
    with without_autocast(t):
        temb, modules = _embedded(self, t, self.n_channels, True)
    return unet.run(self, modules, unet.Shape(self.n_resblocks), input, temb)


def ddgan(self: Twin, x: Tensor, time_cond: Tensor, z: Tensor) -> Tensor:
    zemb = self.z_transform(z)
    temb, modules = _embedded(self, time_cond, self.nf, self.conditional)
    y = unet.run(self, modules, unet.Shape(self.num_res_blocks), _centered(x, self.config.centered), temb, zemb)
    return y if self.not_use_tanh else y.tanh()


def _on_spectrograms(
    self: Twin, pair: Sequence[Tensor], time: Tensor, is_centered: bool, is_conditional: bool
) -> Tensor:
    require(hasattr(self, "sigmas") or self.embedding_type == "fourier")  # As written, it reads them in any case.
    x = torch.cat([part for spectrogram in pair for part in (spectrogram.real, spectrogram.imag)], 1)
    temb, modules = _embedded(self, time, self.nf, is_conditional)
    return unet.run(self, modules, unet.Shape(self.num_res_blocks, -2), _centered(x, is_centered), temb)


def _as_complex(y: Tensor) -> Tensor:
    return torch.view_as_complex(y.permute(0, 2, 3, 1).contiguous())[:, None]


def sgmse(self: Twin, x: Tensor, time_cond: Tensor) -> Tensor:
    y = _on_spectrograms(self, (x[:, :1], x[:, 1:2]), time_cond, self.centered, self.conditional)
    return _as_complex(self.output_layer(_over_sigma(self, y, time_cond, self.scale_by_sigma)))


def sgmse_48k(self: Twin, x: Tensor, time_cond: Tensor) -> Tensor:
    y = _on_spectrograms(self, (x[:, :1], x[:, 1:2]), time_cond, self.centered, self.conditional)
    return _as_complex(_over_sigma(self, self.output_layer(y), time_cond, self.scale_by_sigma))


def sgmse_v2(self: Twin, x: Tensor, y: Tensor, t: Tensor) -> Tensor:
    return _as_complex(self.output_layer(_on_spectrograms(self, (x, y), t, True, True)))
