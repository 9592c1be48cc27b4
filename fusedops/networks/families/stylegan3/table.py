"""The methods of NVIDIA's StyleGAN3. StyleGAN2's table has those that the two share."""

from __future__ import annotations

from fusedops.networks.families.shared import gradfix
from fusedops.networks.families.stylegan2.table import mapping_averages, uses_float16
from fusedops.networks.families.stylegan3 import generator
from fusedops.networks.methods import PLAIN, Arguments, Family, Method, Pool, Shape, Spellings, Unshaped
from fusedops.networks.twins import Twin, label_of

_INPUT: dict[str, Shape] = {
    "weight": ("outputs", "channels"),
    "transform": (3, 3),
    "freqs": ("channels", 2),
    "phases": ("channels",),
}


def _magnitudes(arguments: Arguments) -> tuple[str, ...]:
    return ("magnitude_ema",) if arguments.get("update_emas") else ()


def _least_need(network: Twin, _: bool) -> float:
    """With 1 x 1 convolutions alone, as in StyleGAN3-R, a fused layer keeps nearly all that the author's does."""
    sizes = {layer.weight.shape[-1] for layer in network if label_of(layer) == "stylegan3.SynthesisLayer"}
    return 10 if sizes == {1} else 0


METHODS = [
    Method(
        "MappingNetwork.forward",
        {"7d3682f981d83a7d": "stylegan3"},
        is_entry=True,
        pool=Pool.MAPPING_AND_AUGMENT,
        averages=mapping_averages,
    ),
    Method(
        "modulated_conv2d",
        {"8d5ca02f9bd8fd86": "stylegan3", "8afca75c1a57be1d": PLAIN},
        generator.convolution,
        is_entry=True,
        is_bare_convolution=True,
    ),
    Method(
        "SynthesisInput.forward",
        {"b811415de7b240fc": "stylegan3", "304c3b6ea9d259f3": "stylegan3-editing", "df07fbb67bb6e0bf": PLAIN},
        generator.fourier_features,
        tensors=_INPUT,
        is_entry=True,
    ),
    Method(
        "SynthesisInput.forward",
        {"abd5ca327bdb2399": "stylegan-xl", "1f5b3a1410ebdeb6": "stylegan-xl", "a868467e017f863b": PLAIN},
        generator.contiguous_fourier_features,
        tensors=_INPUT,
        is_entry=True,
    ),
    Method(
        "SynthesisLayer.forward",
        {"5a654b338df764fc": "stylegan3", "2cd7e3706d0ced2e": PLAIN},
        generator.layer,
        spellings=Spellings(
            ("force_fp32", "is_torgb", "noise_mode", "update_emas"), ("94fa8cdc5d94b320", "d78533f021ecc0e9")
        ),
        tensors={
            "weight": ("out_channels", "in_channels", "conv_kernel", "conv_kernel"),
            "bias": ("out_channels",),
            "magnitude_ema": (),
            "up_filter": Unshaped.FILTER,
            "down_filter": Unshaped.FILTER,
        },
        is_entry=True,
        averages=_magnitudes,
    ),
    Method(
        "SynthesisNetwork.forward",
        {"d65527134194adff": "stylegan3", "9776394250ebc902": "StyleGAN-Human", "f5be070c44a23d39": PLAIN},
        is_entry=True,
        is_chain=True,
        is_open_to_forks=True,
        pool=Pool.MAIN,
        least_need=_least_need,
        averages=_magnitudes,
        uses_float16=uses_float16,
        weight_switch=gradfix.WITH_WEIGHTS_PER_IMAGE,
    ),
    Method("filtered_lrelu", {"466b453beac07347": "stylegan3", "2207c3a0add7b85a": PLAIN}, is_op=True),
]
FAMILY = Family(METHODS)
