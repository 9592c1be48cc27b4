"""The residual and attention blocks. What flows between them is float32 and channels-last."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fusedops import _compat
from fusedops.graphs.branch import on_side_stream, side_stream_waits_for_main
from fusedops.networks import modes
from fusedops.networks.families.ncsnpp import layers
from fusedops.networks.families.ncsnpp.layers import convolution, expect, require
from fusedops.networks.steps import is_contiguous
from fusedops.networks.twins import Twin, label_of
from fusedops.ops import scaled_conv
from fusedops.ops.activations import ACTIVATIONS
from fusedops.ops.arguments import aligned
from fusedops.ops.group_norm import Settings, group_norm
from fusedops.ops.scaled_conv import CHANNEL_MULTIPLE, Features, Filter, Norm, Scaled, features_of

# For each kind of residual block, which of its two norms take their weight and bias from a latent.
ADAPTIVE_NORMS = {
    "ncsnpp.ResnetBlockBigGANpp": (False, False),
    "ncsnpp.ResnetBlockBigGANpp_Adagn": (True, True),
    "ncsnpp.ResnetBlockBigGANpp_Adagn_one": (True, False),
}
# Up to this many elements, a block's kernels leave room on the GPU for its shortcut to run beside them in a graph.
_MOST_BESIDE = 1 << 22
_MOST_TOGETHER = 16  # Linear layers. A copy of all their weights would be the peak of a call with one small image.


class Sum(NamedTuple):
    """A block's last pass. It waits to see whether a skip connection is to be joined to its result."""

    features: Features
    residual: Tensor | None = None
    gain: float = 1

    def tensor(self, tail: Tensor | None = None) -> Tensor:
        require(
            tail is None or (len(tail), *tail.shape[2:]) == (len(self.features.node), *self.features.node.shape[2:])
        )
        require(self.residual is None or self.residual.shape == self.features.node.shape)
        return scaled_conv.combine(self.features, self.residual, self.gain, tail)


def gain_of(layer: Twin) -> float:
    return math.sqrt(0.5) if layer.skip_rescale else 1


def _together(x: Tensor, linears: Sequence[Twin], batch: int, more_bias: Sequence[Tensor] = ()) -> Tensor:
    """The results of all the layers side by side, from a few products."""
    require(x.dim() == 2 and all(expect(layer, "torch.Linear").bias is not None for layer in linears))
    groups = [linears[first : first + _MOST_TOGETHER] for first in range(0, len(linears), _MOST_TOGETHER)]
    products = [functional.linear(x, torch.cat([layer.weight for layer in group])) for group in groups]
    bias = torch.cat([layer.bias for layer in linears])
    bias = bias + torch.cat(list(more_bias)) if more_bias else bias
    return (torch.cat(products, 1) + bias).float().expand(batch, -1)


class Conditions:
    """What the time's and the latent's embeddings give each of some residual blocks."""

    def __init__(self, blocks: Sequence[Twin], x: Tensor, temb: Tensor | None, zemb: Tensor | None) -> None:
        self.filters = layers.Filters(x.device)
        self.offsets: dict[Twin, Tensor] = {}  # By block, with the bias of its first convolution.
        self._styles: dict[Twin, tuple[Tensor, Tensor]] = {}  # By norm, with their largest magnitudes.
        if temb is not None:
            self._add_time(blocks, temb, len(x))
        pairs = (zip((b.GroupNorm_0, b.GroupNorm_1), ADAPTIVE_NORMS[str(label_of(b))]) for b in blocks)
        adaptive = [expect(norm, "ncsnpp.AdaptiveGroupNorm") for pair in pairs for norm, is_so in pair if is_so]
        require(bool(adaptive) == (zemb is not None))
        if zemb is not None:
            self._add_latent(adaptive, zemb, len(x))
        side_stream_waits_for_main()

    def _add_time(self, blocks: Sequence[Twin], temb: Tensor, batch: int) -> None:
        require(len({layers.activation_of(block.act) for block in blocks}) == 1)
        biases = [convolution(block.Conv_0, block.in_ch, 3).bias for block in blocks]
        linears, sizes = [expect(block.Dense_0, "torch.Linear") for block in blocks], [len(bias) for bias in biases]
        require([layer.out_features for layer in linears] == sizes)
        self.offsets.update(zip(blocks, _together(blocks[0].act(temb), linears, batch, biases).split(sizes, 1)))

    def _add_latent(self, norms: Sequence[Twin], zemb: Tensor, batch: int) -> None:
        table = _together(zemb, [norm.style for norm in norms], batch)
        # One image's NaN must not spoil the scaling of the others.
        largest = table.detach().abs().masked_fill_(~table.isfinite(), 0).amax(0)
        sizes = [norm.style.out_features for norm in norms]
        self._styles.update(zip(norms, zip(table.split(sizes, 1), largest.split(sizes))))

    def norm(self, layer: Twin, act: Twin, channels: int) -> Norm:
        styles = self._styles.get(layer)
        plain = expect(layer if styles is None else layer.norm, "torch.GroupNorm")
        require(plain.num_channels == channels and not (channels % CHANNEL_MULTIPLE or channels % plain.num_groups))
        name, alpha = layers.activation_of(act)
        settings = Settings(plain.num_groups, plain.eps, ACTIVATIONS[name].number, alpha)
        if styles is None:
            require(plain.weight is not None and plain.bias is not None)
            return Norm(settings, plain.weight, plain.bias, (plain.weight, plain.bias))
        require(plain.weight is None and plain.bias is None and len(styles[1]) == 2 * channels)
        (weight, bias), (first, second) = styles[0].chunk(2, 1), styles[1].chunk(2)
        return Norm(settings, weight, bias, (first, second))


def scaled_weights(w: Tensor, norm: Norm, shape: torch.Size) -> Scaled | None:
    require(len(w) % CHANNEL_MULTIPLE == 0)
    return on_side_stream(lambda: scaled_conv.scaled_for(w, norm, shape)) if layers.uses_float16(w.device) else None


def norm_conv(x: Features, norm: Norm, w: Tensor, offset: Tensor, scaled: Scaled | None) -> Features:
    return scaled_conv.norm_conv(x, norm, w, offset, scaled, modes.current().rules)


def _with_dropout(norm: Norm, dropout: Twin, shape: torch.Size) -> Norm:
    if not (dropout.training and dropout.p):
        return norm
    _, channels, height, width = shape
    strides = channels * height * width, height * width, width, 1
    mask = modes.current().draws.dropout_mask(dropout.p, shape, strides, torch.float32)
    return norm._replace(mask=aligned(mask, torch.channels_last), keep=1 / (1 - dropout.p))


def _has_shortcut_conv(block: Twin) -> bool:
    return bool(block.in_ch != block.out_ch or block.up or block.down)


def _shortcut(x: Tensor, w: Tensor, resampling: Filter | None, is_up: bool) -> Tensor:
    """A 1 x 1 convolution commutes with the filter, so it takes the smaller image."""
    x = layers.filtered(x, resampling) if resampling and not is_up else x
    x = layers.convolve(x, w, None)
    return layers.filtered(x, resampling) if resampling and is_up else x


def residual(block: Twin, x: Tensor, conditions: Conditions) -> Sum:
    first = convolution(block.Conv_0, x.shape[1], 3)
    second = convolution(block.Conv_1, first.out_channels, 3)
    factors = (2, 1) if block.up else (1, 2)
    resampling = conditions.filters.of(block, x, *factors) if block.up or block.down else None
    norm = conditions.norm(block.GroupNorm_0, block.act, x.shape[1])._replace(filter=resampling)
    scaled, bias = scaled_weights(first.weight, norm, x.shape), second.bias
    is_beside = _has_shortcut_conv(block) and scaled is not None and x.numel() <= _MOST_BESIDE
    if is_beside:
        side_stream_waits_for_main()
    h = norm_conv(features_of(x), norm, first.weight, conditions.offsets.get(block, first.bias), scaled)
    if _has_shortcut_conv(block):
        conv = convolution(block.Conv_2, x.shape[1], 1)
        require(conv.out_channels == second.out_channels)
        shortcut = functools.partial(_shortcut, x, conv.weight, resampling, block.up)
        x, bias = on_side_stream(shortcut) if is_beside else shortcut(), on_side_stream(lambda: second.bias + conv.bias)
    norm = conditions.norm(block.GroupNorm_1, block.act, first.out_channels)
    norm = _with_dropout(norm, expect(block.Dropout_0, "torch.Dropout"), h.node.shape)
    scaled = scaled_weights(second.weight, norm, h.node.shape)
    return Sum(norm_conv(h, norm, second.weight, bias, scaled), x, gain_of(block))


def _joined_projections(block: Twin, channels: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The weights and biases of two 1 x 1 convolutions that do the work of four.

    A query times the keys' weights can meet the pixels themselves. The keys' bias adds the same to all of a query's
    scores, which the softmax ignores. The values' projection can follow the mean over pixels, and so join the last.
    """
    query, key, value, last = (expect(getattr(block, f"NIN_{i}"), "ncsnpp.NIN") for i in range(4))
    require(all(each.W.shape == (channels, channels) for each in (query, key, value, last)))
    with _compat.without_autocast(key.W):
        to_keys = key.W * channels**-0.5
        bias = torch.addmv(last.b, last.W.t(), value.b).add(key.b, alpha=0)  # Its gradient is 0, and not None.
        first, second = to_keys @ query.W.t(), last.W.t() @ value.W.t()
        return first[:, :, None, None], torch.mv(to_keys, query.b), second[:, :, None, None], bias


def _as_rows(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(1, 2)


def attention(block: Twin, x: Tensor) -> Sum:
    norm, (batch, channels, height, width) = expect(block.GroupNorm_0, "torch.GroupNorm"), x.shape
    require(channels % CHANNEL_MULTIPLE == 0)
    to_queries, query_bias, to_result, bias = on_side_stream(lambda: _joined_projections(block, channels))
    h = group_norm(x, norm.num_groups, norm.weight, norm.bias, norm.eps).to(_compat.autocast_dtype(x.device) or x.dtype)
    scores = _as_rows(layers.convolve(h, to_queries, query_bias)) @ _as_rows(h).transpose(1, 2)
    means = (scores.softmax(2) @ _as_rows(h)).view(batch, height, width, channels).permute(0, 3, 1, 2)
    return Sum(features_of(layers.convolve(means, to_result, bias)), x, gain_of(block))


# The steps, for a network whose own `forward` is unknown. Each takes and returns what the block does.


def _entering(x: Tensor) -> Tensor:
    require(x.dim() == 4 and x.numel() and is_contiguous(x))
    require(x.dtype in (torch.float32, _compat.autocast_dtype(x.device)))
    return aligned(x.float(), torch.channels_last)


def _leaving(result: Sum, shortcut: torch.dtype | None) -> Tensor:
    """`shortcut` is its dtype, or None if it is a convolution's."""
    y = result.tensor()
    computed = _compat.autocast_dtype(y.device) or torch.float32
    return torch.empty(y.shape, dtype=torch.promote_types(shortcut or computed, computed), device=y.device).copy_(y)


def residual_step(self: Twin, x: Tensor, temb: Tensor | None = None, zemb: Tensor | None = None) -> Tensor:
    result = residual(self, _entering(x), Conditions([self], x, temb, zemb))
    return _leaving(result, None if _has_shortcut_conv(self) else x.dtype)


def attention_step(self: Twin, x: Tensor) -> Tensor:
    return _leaving(attention(self, _entering(x)), x.dtype)
