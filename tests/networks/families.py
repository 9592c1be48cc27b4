"""One way to build and call a generator of each family: our miniature, or the real one of the checkout on the path."""

import importlib

import pytest
import torch

from fusedops.graphs import slots
from tests.networks import miniatures

NAMES = ("stylegan2", "stylegan3-t", "stylegan3-r", "rosinality")
# For what the host stand-in cannot show.
on_a_gpu = pytest.mark.parametrize("kernel_device", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)


def _miniature(name, half):
    miniatures.register()
    module = importlib.import_module(f"{miniatures.__name__}.{name.partition('-')[0]}")
    return module.Generator(*{"stylegan2": [half], "stylegan3-t": [3, half], "stylegan3-r": [1, half]}.get(name, []))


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


def build(name, is_real, device, half=False):
    return disturb((real if is_real else _miniature)(name, half)).to(device)


def build_discriminator(name, is_real, device, half=False):
    """For the images of `build`."""
    if not is_real:
        miniatures.register()
        module = importlib.import_module(f"{miniatures.__name__}.{name if name == 'rosinality' else 'stylegan2'}")
        network = module.Discriminator(*[half] * (name != "rosinality"))
    elif name == "rosinality":
        network = importlib.import_module("model").Discriminator(16)
    else:
        module = importlib.import_module("training.networks" + "_stylegan2" * (name != "ada"))
        network = module.Discriminator(0, 32, 3, channel_max=40, num_fp16_res=2 * half, conv_clamp=256)
    return disturb(network).to(device)


def build_augmentation(name, is_real, device, half=False):
    miniatures.register()
    if not is_real:
        return importlib.import_module(f"{miniatures.__name__}.augmentation").AugmentPipe().to(device)
    kinds = "xflip rotate90 xint scale rotate aniso xfrac brightness contrast lumaflip hue saturation"
    return importlib.import_module("training.augment").AugmentPipe(**dict.fromkeys(kinds.split(), 1)).to(device)


def judge(network, images, **options):
    if not hasattr(network, "b16"):
        return network(images)
    # Our miniature of StyleGAN3 draws wider than it is high.
    return network(images if images.shape[2] == images.shape[3] else images[..., :16].contiguous(), None, **options)


def latents(network, batch=2):
    width = getattr(network, "z_dim", None) or network.style_dim
    return torch.randn(batch, width).to(next(network.parameters()).device)


def draw(network, z, random=False, psi=1, **options):
    if hasattr(network, "synthesis"):
        return network(z, None, truncation_psi=psi, noise_mode="random" if random else "const", **options)
    return network([z], truncation=psi, truncation_latent=z[:1] * 0, randomize_noise=random, **options)[0]


def layers(network):
    return [module for module in network.modules() if type(module).__name__ in ("SynthesisLayer", "StyledConv")]


def recordings():
    return sum(len(slot.recordings) for slot in slots._slots.values())


def has_backward_graphs():
    return any(slot.pool and slot.pool.has_backward for slot in slots._slots.values())


def difference(got, want):
    assert (got.shape, got.dtype, got.stride()) == (want.shape, want.dtype, want.stride())
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


def assert_same(got, want):
    """Apart from float32 rounding, which the phases of StyleGAN3's waves enlarge."""
    assert difference(got, want) < 2e-5
