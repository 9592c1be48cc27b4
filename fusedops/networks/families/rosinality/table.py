"""The methods of rosinality's stylegan2-pytorch."""

from __future__ import annotations

import functools

from fusedops.networks.families.rosinality import discriminator, generator, reading
from fusedops.networks.families.shared import dense, gradfix
from fusedops.networks.methods import PLAIN, Family, Method, Pool, Shape, Spellings, Unshaped

_spellings = functools.partial(Spellings, keeps_dtype=True)
_CONVOLUTION_FLAGS = "demodulate", "downsample", "fused", "upsample"
_CONVOLUTION: dict[str, Shape] = {"weight": (1, "out_channel", "in_channel", "kernel_size", "kernel_size")}
_TO_RGB: dict[str, Shape] = {"bias": (1, "planes", 1, 1)}

METHODS = [
    Method(
        "EqualLinear.forward",
        {"64ce198cfb0f89a2": "stylegan2-pytorch", "af0e0652d919b1e3": "SemanticStyleGAN", "554491775fd4d664": PLAIN},
        generator.fully_connected,
        spellings=_spellings(("activation",), ("4fd9238e9f88f7f0", "e8acdf3b54609ed7", "a5a9b96058337ea7")),
        tensors=dense.TENSORS,
    ),
    Method(
        "Blur.forward",
        {"b772c82b8ca5f829": "stylegan2-pytorch", "e4e60ed5de8fceb2": PLAIN},
        spellings=_spellings((), ("636a29a83d15047f",)),
        tensors={"kernel": Unshaped.FILTER},
    ),
    Method(
        "NoiseInjection.forward",
        {"5bd1b61083c4aba4": "stylegan2-pytorch", "a603baecc9a0e7a8": PLAIN},
        spellings=_spellings(("noise",), ("59fa1330b2926f19", "442f58c1416a312b")),
        tensors={"weight": (1,)},
        drawing=generator.drawing_noise,
    ),
    Method(
        "FusedLeakyReLU.forward",
        {"f93cde19d5f60bf3": "stylegan2-pytorch", "2ccf33c5b5e6ecc9": PLAIN},
        spellings=_spellings((), ("e67bd3bea0e9e75e", "8fce4bd761fb398d")),
        tensors={"bias": ("channels",)},
    ),
    Method(
        "ModulatedConv2d.forward",
        {
            "3f41701f6718ef6b": "stylegan2-pytorch",
            "f717140ec60783b7": "pixel2style2pixel",
            "4c44cc47b713f2b2": "SemanticStyleGAN",
            "84dba466ef81c31f": PLAIN,
        },
        generator.convolution,
        spellings=_spellings(
            _CONVOLUTION_FLAGS,
            ("7b71a951f73c5b4c", "c6a13b6d6bf4a9c0", "eb1c6a6cd6b6a6b9", "624a41aa94f76d91"),
        ),
        tensors=_CONVOLUTION,
        is_entry=True,
        is_bare_convolution=True,
    ),
    Method(
        "StyledConv.forward",
        {"9a6826768a43eb4e": "stylegan2-pytorch", "17b08e1805d6689e": PLAIN},
        generator.layer,
        spellings=_spellings(("noise",), ("3617b69eb7022983", "631c2169f0cc0571")),
        tensors={},
        is_entry=True,
    ),
    Method(
        "ToRGB.forward",
        {"7e925925eaaef59f": "stylegan2-pytorch", "5e89839cfa74435f": PLAIN},
        generator.to_rgb,
        spellings=_spellings(("skip",), ("0516ae8804ce9827", "d56fe736e8fe14f8")),
        tensors=_TO_RGB,
        is_entry=True,
    ),
    # StyleCLIP's versions of those three also return their styles.
    Method(
        "ModulatedConv2d.forward",
        {"37736ac89e2d09c9": "StyleCLIP", "72427606187896c9": PLAIN},
        generator.convolution_with_styles,
        spellings=_spellings(_CONVOLUTION_FLAGS, ("649256359e0fa330", "fed8fb6d7547c0e7")),
        tensors=_CONVOLUTION,
        is_entry=True,
        is_bare_convolution=True,
    ),
    Method(
        "StyledConv.forward",
        {"e8da0a3f42bf093b": "StyleCLIP", "c8e3ea5cda599646": PLAIN},
        generator.layer_with_styles,
        spellings=_spellings(("noise",), ("93d6c20abd3bd371", "af7bc00d9f5716fc")),
        tensors={},
        is_entry=True,
    ),
    Method(
        "ToRGB.forward",
        {"68a3b664c859fcd5": "StyleCLIP", "0f6d1d3e2dcbda55": PLAIN},
        generator.to_rgb_with_styles,
        spellings=_spellings(("skip",), ("8fdce8124eb064be", "bf77d9b30b464b46")),
        tensors=_TO_RGB,
        is_entry=True,
    ),
    Method(
        "Generator.forward",
        {"4b0f619e5f3d4736": "stylegan2-pytorch", "e9be944fa960e705": "pixel2style2pixel", "76b072c881cde815": PLAIN},
        is_entry=True,
        is_chain=True,
        is_open_to_forks=True,
        pool=Pool.MAIN,
        weight_switch=gradfix.WITH_WEIGHTS_PER_IMAGE,
        entry=generator.generator,
        on_discovery=reading.start,
    ),
    Method(
        "EqualConv2d.forward",
        {"82bd43e7746eb2a8": "stylegan2-pytorch", "4fa490b5c4f20a6e": PLAIN},
        tensors={"weight": ("out_channels", "in_channels", "size", "size"), "bias": ("out_channels",)},
    ),
    Method(
        "ResBlock.forward",
        {"87f6a9a29593ff99": "stylegan2-pytorch", "049ea907adb1b221": PLAIN},
        discriminator.block,
        tensors={},
        is_entry=True,
        is_for_training=True,
    ),
    Method(
        "Discriminator.forward",
        {"e3f76435636b89b5": "stylegan2-pytorch", "744724e96ef596a5": PLAIN},
        sequence_step=discriminator.trunk,
        is_entry=True,
        is_chain=True,
        is_for_training=True,
        pool=Pool.FROZEN_DISCRIMINATOR,
        least_need=lambda _, is_trained: 0.75 if is_trained else 0.5,
        ignores_layout=True,
        weight_switch=gradfix.WITH_SHARED_WEIGHTS,
    ),
    Method(
        "MultiResolutionDataset.__getitem__",
        {"063b21c2efcef36a": "stylegan2-pytorch", "08b51c1d4a1e858c": PLAIN},
        is_entry=True,
        is_for_training=True,
    ),
    Method(
        "fused_leaky_relu",
        {
            "9c627a34e698ef3d": "stylegan2-pytorch",
            "f6990a8c9a2012ef": "pixel2style2pixel",
            "a66f68c9342e0b2a": "StyleGAN-Human",
            "0e7a2df097ee40b1": "StyleSDF",
            "c417e297caea9cc6": PLAIN,
        },
        is_op=True,
    ),
    Method(
        "upfirdn2d",
        {
            "6e0091eeed8419b3": "stylegan2-pytorch",
            "0a9cbe9910b3b123": "pixel2style2pixel",
            "018e661680ae1a59": "StyleGAN-Human",
            "f2c803e7d4eab810": PLAIN,
        },
        is_op=True,
    ),
    # Forks that could not compile the ops have them in plain PyTorch. All that these call shapes the result.
    Method(
        "fused_leaky_relu",
        {"75ce3cfa4cce5ace": "StyleGAN-Human", "b7e4aa4d3d178272": "StyleCLIP", "0d9df4216b69d795": "VToonify"},
    ),
    Method("upfirdn2d", {"21e8cf7665797fa8": "StyleGAN-Human", "a3b906106021e01f": "VToonify"}),
    Method(
        "upfirdn2d_native",
        {"346a39787431ffc3": "stylegan2-pytorch", "2018cc3ecee6106b": "StyleGAN-Human", "82a9e667b0af35db": "VToonify"},
    ),
    Method(
        "ConstantInput.forward",
        {"4aaa6e8df08d016d": "stylegan2-pytorch", "498682366fb2ff09": PLAIN},
        spellings=_spellings((), ("f01780ce3985832e", "99b92b51069d97a7")),
    ),
    Method("PixelNorm.forward", {"77907151666c55d9": "stylegan2-pytorch", "81ba183b6a773010": PLAIN}),
    Method(
        "Upsample.forward",
        {"83113dc6e3257de6": "stylegan2-pytorch", "e5728077c70db196": PLAIN},
        spellings=_spellings((), ("707b6d29f05229da", "b533ba4dcdb17f8c")),
    ),
    Method("conv2d", {"9a5328e2dca340f9": "stylegan2-pytorch"}),
    Method("conv_transpose2d", {"13734fb1d74fae7c": "stylegan2-pytorch"}),
]
FAMILY = Family(METHODS)
