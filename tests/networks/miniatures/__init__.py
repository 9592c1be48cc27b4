"""Small networks of our own, with the class names, attributes and arguments of the three known families.

They let the steps be tested without anyone else's code. Each follows its paper in plain PyTorch, with a convolution for
each image. `register` gives their methods the forms of the real ones.
"""

import ast
from pathlib import Path

from fusedops.networks import digests

_NVIDIA = {"FullyConnectedLayer.forward": "nvidia.dense"}
FORMS = {
    "operations": {
        **dict.fromkeys(["bias_act", "filtered_lrelu", "fused_leaky_relu", "upfirdn2d"], "op"),
        **dict.fromkeys(["conv2d", "conv2d_resample", "upsample2d", "downsample2d"], "pure"),
    },
    "stylegan2": {
        **_NVIDIA,
        "normalize_2nd_moment": "pure",
        "modulated_conv2d": "stylegan2.convolution",
        "MappingNetwork.forward": "stylegan2.mapping",
        "SynthesisLayer.forward": "stylegan2.layer",
        "ToRGBLayer.forward": "stylegan2.to_rgb",
        "SynthesisBlock.forward": "stylegan2.block",
        "SynthesisNetwork.forward": "stylegan2.synthesis",
        "Conv2dLayer.forward": "discriminator.nvidia_layer",
        "DiscriminatorBlock.forward": "discriminator.nvidia_block",
        "DiscriminatorEpilogue.forward": "pure",
        "Discriminator.forward": "discriminator.network",
    },
    "augmentation": {"AugmentPipe.forward": "training.augmentation"},
    "dataset": {"MultiResolutionDataset.__getitem__": "training.dataset"},
    "stylegan3": {
        "modulated_conv2d": "stylegan3.convolution",
        "SynthesisInput.forward": "stylegan3.input",
        "SynthesisLayer.forward": "stylegan3.layer",
        "SynthesisNetwork.forward": "stylegan3.synthesis",
    },
    "rosinality": {
        "ConstantInput.forward": "pure",
        "EqualLinear.forward": "rosinality.dense",
        "Blur.forward": "rosinality.blur",
        "Upsample.forward": "rosinality.upsampling",
        "NoiseInjection.forward": "rosinality.noise",
        "FusedLeakyReLU.forward": "rosinality.activation",
        "ModulatedConv2d.forward": "rosinality.convolution",
        "StyledConv.forward": "rosinality.layer",
        "ToRGB.forward": "rosinality.to_rgb",
        "Generator.forward": "rosinality.generator",
        "EqualConv2d.forward": "discriminator.rosinality_convolution",
        "ResBlock.forward": "discriminator.rosinality_block",
        "Discriminator.forward": "discriminator.network",
    },
}


def register():
    for stem, forms in FORMS.items():
        for name, node in digests.definitions(ast.parse(Path(__file__).with_name(f"{stem}.py").read_bytes())):
            if name in forms:
                digests.KNOWN[name, digests.digest(node)] = forms[name]
