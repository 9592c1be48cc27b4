"""One way to build and call a generator of each family: our miniature, or the real one of the checkout on the path."""

import importlib
import pickle
import re

import pytest
import torch

import fusedops
from fusedops.graphs import slots
from fusedops.networks.families.rosinality import plain as rosinality
from fusedops.networks.families.shared import plain_ops
from fusedops.networks.families.stylegan2 import plain as stylegan2
from fusedops.networks.families.stylegan2.plain_augmentation import AugmentPipe
from fusedops.networks.families.stylegan3 import plain as stylegan3
from tests.networks import diffusion

NAMES = ("stylegan2", "stylegan3-t", "stylegan3-r", "rosinality")
# For what the host stand-in cannot show.
on_a_gpu = pytest.mark.parametrize("kernel_device", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)


def make_plain_ops_a_judge(monkeypatch):
    """They then use no kernel, and a slope and a gain that no step could have assumed."""
    monkeypatch.setattr(plain_ops, "IMPL", "ref")
    monkeypatch.setattr(plain_ops, "FLOAT16_DEVICES", ("cpu", "cuda"))
    monkeypatch.setitem(plain_ops.activation_funcs, "lrelu", plain_ops.Activation(0.3, 1.25))


def unusual(network, half=False):
    """Gives it numbers that show a mistake. Its filters are lopsided, and its largest block may be in float16."""
    lopsided = torch.tensor([1.0, 3, 4, 2])[:, None] * torch.tensor([2.0, 3, 3, 1]) / 90
    numbers = {"bias_gain": 0.5, "lr_mul": 0.5, "magnitude_ema_beta": 0.75}
    for parameter in network.parameters():
        parameter.data.normal_()
    for name, module in network.named_modules():
        vars(module).update({key: value for key, value in numbers.items() if hasattr(module, key)})
        for f in (buffer for key, buffer in module._buffers.items() if key in ("resample_filter", "kernel")):
            f.copy_(lopsided * f.sum())
        if name.endswith("b16"):
            module.use_fp16 = half
        if isinstance(module, rosinality.FusedLeakyReLU):
            module.negative_slope, module.scale = 0.3, 1.25
        if isinstance(module, stylegan3.SynthesisInput):
            module.transform.copy_(torch.tensor([[1.2, 0.3, 0.1], [-0.2, 0.9, 0.4], [0, 0, 1]]))
    return network


def stylegan3_layer(name, channels, size, in_size, up, use_fp16):
    if up == 1:
        return stylegan3.LayerShape(name, channels, size, in_size, (1, 1), (None, None), [0] * 4, use_fp16)
    taps = tuple(fusedops.setup_filter(torch.hann_window(6 * factor), separable=True) for factor in (up, 2))
    padding = [3 * up + 5 - size // 2 * up] * 4
    return stylegan3.LayerShape(name, channels, size, in_size, (up, 2), taps, padding, use_fp16)


def _miniature(name, half):
    """The family's plain network, with awkward sizes."""
    if name == "rosinality":
        return unusual(rosinality.Generator([24, 13], 16, 1, rate=1))
    if name == "stylegan2":
        synthesis = stylegan2.SynthesisNetwork([40, 21, 8], 16, clamp=4)
    else:
        size = 3 if name == "stylegan3-t" else 1
        shapes = [
            stylegan3_layer("L0", 21, size, [10, 8], 2, False),
            stylegan3_layer("L1", 13, size, [10, 8], 4, half),
            stylegan3_layer("L2", 3, 1, [20, 16], 1, half),
        ]
        synthesis = stylegan3.SynthesisNetwork(stylegan3.InputShape(24, [10, 8], 6, 1), shapes, 16, 5, 1)
    mapping = stylegan2.MappingNetwork(16, 0, 16, synthesis.num_ws, 1, rate=1)
    return unusual(stylegan2.Generator(mapping, synthesis), half)


def real(name, half, pixels=32, widest=40):
    """The family "ada" is StyleGAN2 as stylegan2-ada-pytorch has it."""
    if name == "rosinality":
        return importlib.import_module("model").Generator(pixels // 2, 64, 2)
    shape, options = (64, 0, 64, pixels, 3), {"channel_max": widest, "num_fp16_res": 2 * half, "conv_clamp": 256}
    if name == "ada":
        return importlib.import_module("training.networks").Generator(*shape, synthesis_kwargs=options)
    if name != "stylegan2":
        options.update(num_layers=5, conv_kernel=3 if name[-1] == "t" else 1, use_radial_filters=name[-1] == "r")
    return importlib.import_module(f"training.networks_{name.partition('-')[0]}").Generator(*shape, **options)


def disturb(network):
    """Move what starts at 0 or 1 well away from there, as training would."""
    for name, tensor in network.state_dict().items():
        if name.endswith(("bias", "noise_strength", "noise.weight", "input.affine.weight", "w_avg")):
            tensor.add_(0.4 * torch.randn_like(tensor))
        elif name.endswith("magnitude_ema"):
            tensor.mul_(0.5 + torch.rand_like(tensor))
    return network.eval().requires_grad_(False)


def _is_denoiser(network):
    """test_sequences.py takes one for a generator of images from noise, and another for its discriminator."""
    return hasattr(network, "all_modules")


def _denoised(network, images):
    return network(images, images.new_full([len(images)], 0.7))


def build(name, is_real, device, half=False):
    if name in diffusion.REAL:
        return diffusion.build(diffusion.REAL[name][0], is_real and name, device).requires_grad_(False)
    return disturb((real if is_real else _miniature)(name, half)).to(device)


def build_discriminator(name, is_real, device, half=False):
    """For the images of `build`."""
    if name in diffusion.REAL:
        return build(name, is_real, device)
    if not is_real and name == "rosinality":
        network = unusual(rosinality.Discriminator([16, 8], stddev_group=0))
    elif not is_real:
        network = unusual(stylegan2.Discriminator([16, 13, 8], group_size=0, clamp=4), half)
    elif name == "rosinality":
        network = importlib.import_module("model").Discriminator(16)
    else:
        module = importlib.import_module("training.networks" + "_stylegan2" * (name != "ada"))
        network = module.Discriminator(0, 32, 3, channel_max=40, num_fp16_res=2 * half, conv_clamp=256)
    return disturb(network).to(device)


def build_augmentation(name, is_real, device, half=False):
    if not is_real:
        return AugmentPipe(fusedops.setup_filter(torch.rand(8))).to(device)
    kinds = "xflip rotate90 xint scale rotate aniso xfrac brightness contrast lumaflip hue saturation"
    return importlib.import_module("training.augment").AugmentPipe(**dict.fromkeys(kinds.split(), 1)).to(device)


def judge(network, images, **options):
    if _is_denoiser(network):
        return _denoised(network, images).mean((2, 3))
    if not hasattr(network, "b16"):
        return network(images)
    # Our miniature of StyleGAN3 draws wider than it is high.
    return network(images if images.shape[2] == images.shape[3] else images[..., :16].contiguous(), None, **options)


def latents(network, batch=2):
    if _is_denoiser(network):
        return diffusion.arguments_for(network, batch)[0]
    width = getattr(network, "z_dim", None) or network.style_dim
    return torch.randn(batch, width).to(next(network.parameters()).device)


def draw(network, z, random=False, psi=1, **options):
    if _is_denoiser(network):
        return _denoised(network, z)
    if hasattr(network, "synthesis"):
        return network(z, None, truncation_psi=psi, noise_mode="random" if random else "const", **options)
    return network([z], truncation=psi, truncation_latent=z[:1] * 0, randomize_noise=random, **options)[0]


def layers(network):
    names = "SynthesisLayer", "StyledConv", "ResnetBlockBigGANpp"
    return [module for module in network.modules() if type(module).__name__ in names]


def pickled_names(value):
    """Those of our modules that its pickle needs."""
    return set(re.findall(rb"fusedops[\w.]*", pickle.dumps(value, 2)))


def recordings():
    return sum(len(slot.recordings) for slot in slots._slots.values())


def has_backward_graphs():
    return any(slot.pool and slot.pool.layout.has_backward for slot in slots._slots.values())


def difference(got, want):
    assert (got.shape, got.dtype, got.stride()) == (want.shape, want.dtype, want.stride())
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


def assert_same(got, want):
    """Apart from float32 rounding, which the phases of StyleGAN3's waves enlarge."""
    assert difference(got, want) < 2e-5
