"""Builds and calls each version of NCSN++: our miniature, or the real one of the checkout on the path."""

import argparse
import functools
import importlib

import torch

from fusedops.networks.families.ncsnpp import plain, plain_blocks, plain_cld, plain_ddgan, plain_sgmse

LOPSIDED = (1, 3, 4, 2)
SMALL = plain.Options([8, 16], 8, attn_resolutions=(4,), fir_kernel=LOPSIDED)
PYRAMIDS = SMALL._replace(progressive="output_skip", progressive_input="input_skip")
MINIATURES = {
    "ncsnpp": lambda: plain.NCSNpp(SMALL._replace(progressive_input="residual")),
    "ddpmpp": lambda: plain.NCSNpp(
        SMALL._replace(fir_kernel=None, embedding_type="positional", progressive_input="residual", skip_rescale=False),
        centered=True,
    ),
    "pyramids": lambda: plain.NCSNpp(
        PYRAMIDS._replace(combination="cat", conditional=False, activation=torch.nn.ELU), scale_by_sigma=False
    ),
    "cld": lambda: plain_cld.NCSNpp(SMALL._replace(planes=6)),
    "ddgan": lambda: plain_ddgan.NCSNpp(SMALL._replace(embedding_type="positional"), 5),
    "ddgan-one": lambda: plain_ddgan.NCSNpp(SMALL, 5, plain_blocks.ResnetBlockBigGANpp_Adagn_one),
    "sgmse": lambda: plain_sgmse.NCSNpp(PYRAMIDS),
    "sgmse-48k": lambda: plain_sgmse.NCSNpp_48k(SMALL._replace(activation=functools.partial(torch.nn.LeakyReLU, 0.2))),
    "sgmse-v2": lambda: plain_sgmse.NCSNpp_v2(PYRAMIDS),
}
# For each value of --family, the versions that its checkout has.
REAL = {
    "score_sde": ["ncsnpp", "ddpmpp", "pyramids"],
    "cld": ["cld"],
    "ddgan": ["ddgan", "ddgan-one"],
    "sgmse": ["sgmse", "sgmse-48k", "sgmse-v2"],
}


def _score_sde(name):
    path = {"ncsnpp": "ve.cifar10_ncsnpp", "ddpmpp": "vp.cifar10_ddpmpp", "pyramids": "ve.church_ncsnpp"}[name]
    config = importlib.import_module(f"configs.{path}_continuous").get_config()
    config.data.image_size = 8
    config.model.update(nf=16, ch_mult=(1, 2), num_res_blocks=1, attn_resolutions=(4,), dropout=0.1)
    return importlib.import_module("models.ncsnpp").NCSNpp(config)


_SHARED_OPTIONS = {
    "nonlinearity": "swish",
    "dropout": 0.1,
    "resamp_with_conv": True,
    "image_size": 8,
    "skip_rescale": True,
    "progressive": "none",
    "progressive_input": "residual",
    "progressive_combine": "sum",
    "fourier_scale": 16,
}


def _cld(_):
    own = {"n_channels": 16, "ch_mult": "1,2", "n_resblocks": 1, "attn_resolutions": "4", "fir_kernel": "1,3,3,1"}
    own.update(
        use_fir=True, resblock_type="biggan", embedding_type="fourier", init_scale=0, image_channels=3, sde="cld"
    )
    return importlib.import_module("models.ncsnpp").NCSNpp(argparse.Namespace(**_SHARED_OPTIONS, **own))


def _ddgan(name):
    own = {"num_channels_dae": 16, "ch_mult": (1, 2), "num_res_blocks": 1, "attn_resolutions": (4,), "fir": True}
    own.update(fir_kernel=[1, 3, 3, 1], embedding_type="positional", conditional=True, centered=True, num_channels=3)
    own.update(nz=5, z_emb_dim=12, n_mlp=1, not_use_tanh=False)
    own.update(resblock_type="biggan" if name == "ddgan" else "biggan_oneadagn")
    module = importlib.import_module("score_sde.models.ncsnpp_generator_adagn")
    return module.NCSNpp(argparse.Namespace(**_SHARED_OPTIONS, **own))


def _sgmse(name):
    suffix = name[len("sgmse") :].replace("-", "_")
    kind = getattr(importlib.import_module(f"sgmse.backbones.ncsnpp{suffix}"), f"NCSNpp{suffix}")
    return kind(nf=16, ch_mult=(1, 2), num_res_blocks=1, attn_resolutions=(4,), image_size=8, dropout=0.1)


def disturb(network):
    """As training would. The repositories start some layers at next to nothing, which would hide their faults."""
    for name, parameter in network.named_parameters():
        if parameter.dim() > 1:
            parameter.data.normal_(0, parameter[0].numel() ** -0.5)
        elif parameter.requires_grad:
            parameter.data.normal_(float("GroupNorm" in name and name.endswith("weight")) or 0.3, 0.4)
    return network.eval()


def build(name, checkout, device):
    real = {"score_sde": _score_sde, "cld": _cld, "ddgan": _ddgan, "sgmse": _sgmse}
    return disturb(real[checkout](name) if checkout else MINIATURES[name]()).to(device)


def arguments_for(network, batch=2):
    """The image first, and then the rest."""
    first = next(module for module in network.all_modules if isinstance(module, torch.nn.Conv2d))
    time = torch.rand(batch) + 0.5 if network.embedding_type == "fourier" else torch.randint(999, [batch])
    given = [torch.randn(batch, first.in_channels, 8, 8), time]
    if hasattr(network, "output_layer"):
        pair = torch.randn(batch, 2, 8, 12, dtype=torch.complex64)
        given[:1] = [part.clone() for part in pair.chunk(2, 1)] if type(network).__name__.endswith("v2") else [pair]
    given += [torch.randn(batch, 5)] if hasattr(network, "z_transform") else []
    return [tensor.to(first.weight.device) for tensor in given]


def blocks_of(network):
    return [module for module in network.all_modules if type(module).__name__.startswith("Resnet")]


def real_valued(tensor):
    return torch.stack([tensor.real, tensor.imag], -1) if tensor.is_complex() else tensor


def error(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    got, want = real_valued(got).double(), real_valued(want).double()
    return ((got - want).norm() / want.norm()).item()
