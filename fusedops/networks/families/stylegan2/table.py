"""The methods of NVIDIA's StyleGAN2, and the ops and pickles of all NVIDIA's repositories."""

from __future__ import annotations

import sys
from typing import Any

from fusedops.networks.draws import with_our_torch
from fusedops.networks.families.shared import dense, gradfix
from fusedops.networks.families.stylegan2 import augmentation, discriminator, generator
from fusedops.networks.methods import PLAIN, Arguments, Family, Method, Pool, Spellings, Unshaped
from fusedops.networks.twins import Twin


def uses_float16(network: Twin, arguments: Arguments) -> bool:
    return not arguments.get("force_fp32") and any(getattr(child, "use_fp16", False) for child in network)


def mapping_averages(arguments: Arguments) -> tuple[str, ...]:
    """Later versions have the argument. ADA's goes by the mode."""
    return ("w_avg",) if arguments.get("update_emas") or arguments["self"].training else ()


def _shares_weights(network: Twin, arguments: Arguments) -> bool:
    """Otherwise the author gives each image its own weights, through which the styles get their gradient."""
    if arguments.get("fused_modconv") not in (None, "inference_only"):
        return not arguments["fused_modconv"]
    defaults = [(getattr(block, "fused_modconv_default", "inference_only"), block.training) for block in network]
    return all(not default or (default == "inference_only" and is_training) for default, is_training in defaults)


def _pickled_source(names: dict[str, Any]) -> str | None:
    """A network from a pickle has no file. The repository's `persistence` module keeps its source."""
    sources: dict[object, str] = getattr(names.get("persistence"), "_module_to_src_dict", {})
    return sources.get(sys.modules.get(names.get("__name__", "")))


_CONVOLUTION = {"weight": ("out_channels", "in_channels", "size", "size"), "bias": ("out_channels",)}
_FILTER = {"resample_filter": Unshaped.FILTER}

METHODS = [
    Method(
        "FullyConnectedLayer.forward",
        {"a2f2b05d6877efdd": "stylegan3", "f5a8e3be47aea86a": PLAIN},
        generator.fully_connected,
        spellings=Spellings((), ("620aab1b406c9c11", "c977a50e84d30f4c")),
        tensors=dense.TENSORS,
    ),
    Method(
        "MappingNetwork.forward",
        {"79f65aa1c79eb179": "stylegan3", "494b6397b2b9f2c4": "stylegan2-ada-pytorch", "4deffadaebdf8a45": PLAIN},
        is_entry=True,
        pool=Pool.MAPPING_AND_AUGMENT,
        averages=mapping_averages,
    ),
    Method(
        "modulated_conv2d",
        {"bbd54af3599cd5e6": "stylegan3", "6de491aedebc0c2e": PLAIN},
        generator.convolution,
        is_entry=True,
        is_bare_convolution=True,
    ),
    Method(
        "SynthesisLayer.forward",
        {"068a038d71967676": "stylegan3", "0e1efd18158f8b95": "stylegan2-ada-pytorch", "e046148f6d083a9f": PLAIN},
        generator.layer,
        spellings=Spellings(("fused_modconv", "gain", "noise_mode"), ("4ec4643177652ee7", "40d5616573480e1d")),
        tensors={**_CONVOLUTION, **_FILTER, "noise_strength": (), "noise_const": Unshaped.ANY},
        is_entry=True,
        drawing=with_our_torch,
    ),
    Method(
        "ToRGBLayer.forward",
        {"73d2bcd331bad577": "stylegan3", "9e447d0200a3be16": PLAIN},
        generator.to_rgb,
        spellings=Spellings(("fused_modconv",), ("7a0e26c8645107b3", "3135cf2203bfaec7")),
        tensors=_CONVOLUTION,
        is_entry=True,
    ),
    Method(
        "SynthesisBlock.forward",
        {
            "6d31aac62d382d43": "stylegan3",
            "00567c17472d2576": "stylegan2-ada-pytorch",
            "fb87a7539741c758": "PyTorch-StudioGAN",
            "f4f0baf081792959": "GET3D",
            "5b4ce4b06249f267": PLAIN,
        },
        generator.block,
        spellings=Spellings(
            ("force_fp32", "fused_modconv", "num_torgb", "update_emas"),
            ("dec0db96b2e9b9d9", "a64ee3400a34a7be", "7edd3f105b40797c", "458e7fd9d90b0252", "b6ab4b03d3b971ca"),
        ),
        tensors={"const": ("channels", "resolution", "resolution"), **_FILTER},
        is_entry=True,
    ),
    Method(
        "SynthesisNetwork.forward",
        {"cda5a9ad418ec7c0": "stylegan3", "bebcfadba30a22bd": "Diffusion-GAN", "642194a85d6a4a43": PLAIN},
        is_entry=True,
        is_chain=True,
        is_open_to_forks=True,
        pool=Pool.MAIN,
        uses_float16=uses_float16,
        weight_switch=gradfix.switch(_shares_weights),
    ),
    Method(
        "Conv2dLayer.forward",
        {"be879892ff33deca": "stylegan3", "0f061d0d2ee0f0b9": PLAIN},
        tensors={**_CONVOLUTION, **_FILTER},
    ),
    Method(
        "DiscriminatorBlock.forward",
        {"2da925aaa7d14489": "stylegan3", "71d01201c25136fa": "stylegan2-ada-pytorch", "2453a2d329c5c7d4": PLAIN},
        discriminator.block,
        tensors=_FILTER,
        is_entry=True,
        is_for_training=True,
    ),
    Method(
        "Discriminator.forward",
        {"0070b587f86da029": "stylegan3", "be662300da657e9c": "stylegan2-ada-pytorch", "31e225937b38123d": PLAIN},
        is_entry=True,
        is_chain=True,
        is_for_training=True,
        pool=Pool.FROZEN_DISCRIMINATOR,
        least_need=lambda _, is_trained: 0.9 if is_trained else 1.3,
        ignores_layout=True,
        uses_float16=uses_float16,
        weight_switch=gradfix.WITH_SHARED_WEIGHTS,
    ),
    Method(
        "AugmentPipe.forward",
        {"1e1ce4fc3b1508af": "stylegan3", "37341c9592559ca6": PLAIN},
        augmentation.note_operations,
        tensors=dict.fromkeys(["p", "Hz_geom", "Hz_fbank"], Unshaped.FILTER),
        is_entry=True,
        is_for_training=True,
        pool=Pool.MAPPING_AND_AUGMENT,
        drawing=with_our_torch,
        finish=augmentation.carry_out,
        obstacle=augmentation.obstacle,
    ),
    Method("bias_act", {"d467875c054bd2a6": "stylegan3", "be15a030bfa47e4b": PLAIN}, is_op=True),
    Method("upfirdn2d", {"b6c1b95acf95609d": "stylegan3"}, is_op=True),
    Method("DiscriminatorEpilogue.forward", {"8a45f0eb7121a52c": "stylegan3", "fce26d6daa332c12": PLAIN}),
    Method("MinibatchStdLayer.forward", {"a4dd3ddf566d22fd": "stylegan3"}),
    Method("normalize_2nd_moment", {"b63e58a65d69117e": "stylegan3"}),
    Method("conv2d_resample", {"322dd0c1278649c8": "stylegan3"}),
    Method("_conv2d_wrapper", {"e750decc6c70d125": "stylegan3", "8a703cd9017a7953": "stylegan2-ada-pytorch"}),
    Method("conv2d", {"e1bac7928fbde097": "stylegan3", "ea1c0465b2f5b9f0": PLAIN}),
    Method("conv_transpose2d", {"2b3140de5929be9c": "stylegan3"}),
    Method("fma", {"c7222ed7d51669e3": "stylegan3"}),
    Method("upsample2d", {"1350d2a44142df92": "stylegan3", "1b94f3d5158428a3": PLAIN}),
    Method("downsample2d", {"ee6a0551eae35e1c": "stylegan3", "11c697714e9618a9": PLAIN}),
    Method("_get_filter_size", {"38cb05de85884924": "stylegan3", "9e0f881137835412": "stylegan3"}),
    Method("_parse_padding", {"7a87894bd8fbe87d": "stylegan3", "6703440a84331045": "stylegan3"}),
    Method("_parse_scaling", {"e9738c5bbaabc454": "stylegan3"}),
]
# That decorator only names a range for the profiler.
FAMILY = Family(METHODS, decorators=("profiled_function.<locals>.decorator",), source_of=_pickled_source)
