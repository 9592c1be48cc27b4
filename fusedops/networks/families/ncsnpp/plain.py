"""NCSN++ in plain PyTorch, after appendix H of "Score-Based Generative Modeling through Stochastic Differential
Equations". The files beside this one have the other repositories' ways into and out of its U-Net."""

from __future__ import annotations

import math
from types import SimpleNamespace
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from fusedops.networks.families.ncsnpp import plain_blocks as layerspp


class Options(NamedTuple):
    widths: Sequence[int]  # At each resolution.
    pixels: int
    planes: int = 3
    blocks: int = 1
    attn_resolutions: Sequence[int] = ()
    fir_kernel: Sequence[float] | None = (1, 3, 3, 1)
    progressive: str = "none"
    progressive_input: str = "none"
    combination: str = "sum"
    embedding_type: str = "fourier"
    conditional: bool = True
    skip_rescale: bool = True
    dropout: float = 0.1
    activation: Callable[[], nn.Module] = nn.SiLU


class UNet(nn.Module):
    """It has the modules, in the order in which `embedding` and `through_unet` take them."""

    def __init__(self, options: Options, block: Callable[..., nn.Module] = layerspp.ResnetBlockBigGANpp) -> None:
        super().__init__()
        self.act, self.nf, self.resblock_type = options.activation(), options.widths[0], "biggan"
        self.num_resolutions, self.num_res_blocks = len(options.widths), options.blocks
        self.attn_resolutions, self.skip_rescale = options.attn_resolutions, options.skip_rescale
        self.progressive, self.progressive_input = options.progressive, options.progressive_input
        self.embedding_type, self.conditional = options.embedding_type, options.conditional
        if self.progressive == "output_skip":
            self.pyramid_upsample = layerspp.Upsample(options.fir_kernel)
        if self.progressive_input == "input_skip":
            self.pyramid_downsample = layerspp.Downsample(options.fir_kernel)
        style = layerspp.BlockStyle(self.act, 4 * self.nf, options.dropout, options.fir_kernel, self.skip_rescale)
        layers = self._layers(options, lambda *sizes, **resampling: block(style, *sizes, **resampling))
        self.all_modules = nn.ModuleList([*self._embedders(), *layers])

    def _embedders(self) -> Iterator[nn.Module]:
        if self.embedding_type == "fourier":
            yield layerspp.GaussianFourierProjection(self.nf)
        if self.conditional:
            yield nn.Linear(self.nf * (2 if self.embedding_type == "fourier" else 1), 4 * self.nf)
            yield nn.Linear(4 * self.nf, 4 * self.nf)

    def _layers(self, options: Options, block: Callable[..., nn.Module]) -> Iterator[nn.Module]:
        def attention(level: int, width: int) -> list[nn.Module]:
            is_due = options.pixels >> level in self.attn_resolutions
            return [layerspp.AttnBlockpp(width, self.skip_rescale)] if is_due else []

        skips, pyramid = [self.nf], options.planes
        yield nn.Conv2d(options.planes, self.nf, 3, padding=1)
        for level, width in enumerate(options.widths):
            for _ in range(options.blocks):
                yield from (block(skips[-1], width), *attention(level, width))
                skips.append(width)
            if level + 1 < len(options.widths):
                yield block(width, width, down=True)
                skips.append(width)
                if self.progressive_input == "input_skip":
                    yield layerspp.Combine(options.planes, width, options.combination)
                    skips[-1] *= 2 if options.combination == "cat" else 1
                elif self.progressive_input == "residual":
                    yield layerspp.Downsample(options.fir_kernel, (pyramid, width))
                    pyramid = width
        now = skips[-1]
        yield from (block(now, now), layerspp.AttnBlockpp(now, self.skip_rescale), block(now, now))
        for level, width in reversed(list(enumerate(options.widths))):
            for _ in range(options.blocks + 1):
                yield block(now + skips.pop(), width)
                now = width
            yield from attention(level, width)
            if not level or self.progressive == "output_skip":
                yield from (layerspp.norm_for(width), nn.Conv2d(width, options.planes, 3, padding=1))
            if level:
                yield block(width, width, up=True)


def embedding(network: Any, modules: Iterator[Any], time: Tensor) -> Tensor | None:
    if network.embedding_type == "fourier":
        waves = next(modules)(torch.log(time))
    else:
        half = network.nf // 2
        frequencies = torch.exp(torch.arange(half, device=time.device).float() * -(math.log(1e4) / (half - 1)))
        waves = torch.cat([wave(time.float()[:, None] * frequencies) for wave in (torch.sin, torch.cos)], 1)
    if not network.conditional:
        return None
    hidden = network.act(next(modules)(waves))
    result: Tensor = next(modules)(hidden)
    return result


def _descend(network: Any, modules: Iterator[Any], x: Tensor, embeddings: Sequence[Any], axis: int) -> list[Tensor]:
    skips = [next(modules)(x)]
    for level in range(1, network.num_resolutions + 1):
        for _ in range(network.num_res_blocks):
            h = next(modules)(skips[-1], *embeddings)
            skips.append(next(modules)(h) if h.shape[axis] in network.attn_resolutions else h)
        if level < network.num_resolutions:
            h = next(modules)(skips[-1], *embeddings)
            if network.progressive_input == "input_skip":
                x = network.pyramid_downsample(x)
                h = next(modules)(x, h)
            elif network.progressive_input == "residual":
                h = x = layerspp.joined(next(modules)(x), h, network.skip_rescale)
            skips.append(h)
    return skips


def through_unet(network: Any, modules: Iterator[Any], x: Tensor, embeddings: Sequence[Any], axis: int = -1) -> Tensor:
    skips = _descend(network, modules, x, embeddings, axis)
    h = next(modules)(skips[-1], *embeddings)
    h = next(modules)(h)
    h, images = next(modules)(h, *embeddings), []
    for level in reversed(range(network.num_resolutions)):
        for _ in range(network.num_res_blocks + 1):
            h = next(modules)(torch.cat([h, skips.pop()], 1), *embeddings)
        h = next(modules)(h) if h.shape[axis] in network.attn_resolutions else h
        if not level or network.progressive == "output_skip":
            activated = network.act(next(modules)(h))
            images.append(next(modules)(activated))
        h = next(modules)(h, *embeddings) if level else h
    total: Tensor = images[0]
    for finer in images[1:]:
        total = network.pyramid_upsample(total) + finer
    return total


class NCSNpp(UNet):
    sigmas: Tensor

    def __init__(self, options: Options, centered: bool = False, scale_by_sigma: bool = True) -> None:
        super().__init__(options)
        self.config = SimpleNamespace(
            data=SimpleNamespace(centered=centered), model=SimpleNamespace(scale_by_sigma=scale_by_sigma)
        )
        self.register_buffer("sigmas", torch.logspace(1.7, -2, 1000, dtype=torch.float64))

    def forward(self, x: Tensor, time_cond: Tensor) -> Tensor:
        modules = iter(self.all_modules)
        temb = embedding(self, modules, time_cond)
        y = through_unet(self, modules, x if self.config.data.centered else 2 * x - 1, [temb])
        if not self.config.model.scale_by_sigma:
            return y
        sigmas = time_cond if self.embedding_type == "fourier" else self.sigmas[time_cond.long()]
        return y / sigmas[:, None, None, None]
