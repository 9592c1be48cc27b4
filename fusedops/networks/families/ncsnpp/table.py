"""The methods of score_sde's NCSN++, and of the repositories that have copied it."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import torch

from fusedops._compat import autocast_dtype
from fusedops.networks import repeats
from fusedops.networks.families.ncsnpp import blocks, versions
from fusedops.networks.methods import PLAIN, Arguments, Family, Method, Pool
from fusedops.networks.twins import Twin

_HOME, _DDGAN = "score_sde_pytorch", "denoising-diffusion-gan"


def _is_autocast(_: Twin, arguments: Arguments) -> bool:
    return any(autocast_dtype(value.device) for value in arguments.values() if isinstance(value, torch.Tensor))


def _obstacle(*_: object) -> str | None:
    """With neither a graph nor a tape, the Python of a fused backward pass outlasts the author's at a small batch."""
    return None if repeats.ARE_SUPPORTED or not torch.is_grad_enabled() else "its gradients are fused from torch 2.1"


def _block(name: str, digests: Mapping[str, str], step: Callable[..., Any]) -> Method:
    return Method(f"{name}.forward", digests, step, is_entry=True, has_torch_layers=True, follows_autocast=True)


def _network(name: str, digests: Mapping[str, str], step: Callable[..., Any], *nested_settings: str) -> Method:
    return _block(name, digests, step)._replace(
        is_chain=True,
        pool=Pool.MAIN,
        most_replayed=128,
        least_need=lambda _, is_trained: 1.3 if is_trained else 0.65,
        reads_no_value=True,
        nested_settings=nested_settings,
        has_second_derivative=False,
        has_independent_samples=True,
        ignores_layout=True,
        uses_float16=_is_autocast,
        obstacle=_obstacle,
    )


METHODS = [
    _network(
        "NCSNpp",
        {"6581d48cbdd8b6b9": _HOME, "bd23f8e3d8fad153": PLAIN},
        versions.score_sde,
        "config.data.centered",
        "config.model.scale_by_sigma",
    ),
    _network("NCSNpp", {"4dacc4f606f602b5": "CLD-SGM", "4031e40721741654": PLAIN}, versions.cld),
    _network("NCSNpp", {"b90fdbbc7e8b9fdc": _DDGAN, "43d36c239786a2b8": PLAIN}, versions.ddgan, "config.centered"),
    _network("NCSNpp", {"a4af9d819f7d7659": "sgmse", "3733beec1ee5c323": PLAIN}, versions.sgmse),
    _network("NCSNpp_48k", {"8f1a756fab3d975e": "sgmse", "5b72a39840e69ff8": PLAIN}, versions.sgmse_48k),
    _network("NCSNpp_v2", {"1ddcf5712c60dea5": "sgmse", "15707b53b1f67794": PLAIN}, versions.sgmse_v2),
    _block("ResnetBlockBigGANpp", {"1b277a72f5d54098": _HOME, "2a5273467bc92f77": PLAIN}, blocks.residual_step),
    _block("ResnetBlockBigGANpp_Adagn", {"ec7065316db945ac": _DDGAN, "0f06c398dfcef5c3": PLAIN}, blocks.residual_step),
    _block(
        "ResnetBlockBigGANpp_Adagn_one", {"1c216d098b3be197": _DDGAN, "cf97b39c6a2bde42": PLAIN}, blocks.residual_step
    ),
    _block("AttnBlockpp", {"a5d521066eda3ca1": _HOME, "31d0fa442969feda": PLAIN}, blocks.attention_step),
    # The steps above do the work of these.
    Method("AdaptiveGroupNorm.forward", {"dd8db1376f0f63ec": _DDGAN, "22cc3bc2f0b478b5": PLAIN}),
    Method("Combine.forward", {"ae9306f04305a111": _HOME, "0e50e6725728c7e9": PLAIN}),
    Method(
        "Conv2d.forward",
        {"86daab686d3c9293": _HOME, "6f3768b47ffa8495": PLAIN},
        tensors={"weight": ("outputs", "inputs", "size", "size"), "bias": ("outputs",)},
    ),
    Method("Downsample.forward", {"a953287f40f0ea02": _HOME, "382d65d240d3f193": PLAIN}),
    Method(
        "NIN.forward",
        {"01f8b9162bc4338c": _HOME, "d9d3f4ed499a607e": PLAIN},
        tensors={"W": ("inputs", "outputs"), "b": ("outputs",)},
    ),
    Method("Upsample.forward", {"9872e4363a39280f": _HOME, "a49cc1b09836208e": PLAIN}),
    Method("_einsum", {"84b3f4dacc9bac80": _HOME}),
    Method("_setup_kernel", {"189610a84bddfc51": _HOME}),
    Method("contract_inner", {"7d184253c8253ef1": _HOME}),
    Method("conv_downsample_2d", {"c9dd0fc38f453dad": _HOME}),
    Method("downsample_2d", {"91d5bf31c8e7e794": _HOME}),
    Method("get_timestep_embedding", {"a6ed0792feb08a50": _HOME}),
    Method("naive_downsample_2d", {"f54ea46f4af3767e": _HOME}),
    Method("naive_upsample_2d", {"e6d54058259eba91": _HOME}),
    Method("upsample_2d", {"e72e1698df9ae11f": _HOME}),
    Method("upfirdn2d", {"2c0c0d1a4f1268ed": "CLD-SGM"}, is_op=True),  # The others have a version of rosinality's.
    # These run as written.
    Method("GaussianFourierProjection.forward", {"fcfc064385247817": _HOME, "2139605371250628": PLAIN}),
    Method("PixelNorm.forward", {"b26fc466a92f95fa": _DDGAN}),
    # No published configuration has these, but the networks' constructors name them.
    Method("ResnetBlockDDPMpp.forward", {"523a5a049295721a": _HOME}),
    Method("ResnetBlockDDPMpp_Adagn.forward", {"789855e34a581e2c": _DDGAN}),
]
FAMILY = Family(METHODS)
