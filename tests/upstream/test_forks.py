"""Forks' own generators: which layers are fused, and that the images are the same."""

import json
from typing import NamedTuple

import pytest

from tests.upstream.test_networks import HELPERS
from tests.upstream.test_nvidia_family import NEEDS


class Fork(NamedTuple):
    folder: str
    module: str
    build: str = "Generator(size, 512, 2)"
    call: str = "G([z])[0]"
    is_fused: bool = True  # Its convolutional layers are, wholly.
    needs: tuple = ()


NVIDIA = "Generator(512, 0, 512, size, 3)", "G(z, None)"
SYNTHESIS = "G.synthesis(G.mapping(z, None))"
FEATURES = "z[:, :, None, None].repeat(1, 1, 16, 16)"
HUMAN = "training_scripts.sg2.training.networks"
FORKS = {
    "Barbershop": Fork("Barbershop", "models.stylegan2.model"),
    "DragGAN": Fork("DragGAN", "training.networks_stylegan2", *NVIDIA),
    "DragGAN-3": Fork("DragGAN", "training.networks_stylegan3", *NVIDIA),
    "DualStyleGAN": Fork("DualStyleGAN", "model.stylegan.model"),
    "Cartoon-StyleGAN": Fork("Cartoon-StyleGAN", "model"),
    "FeatureStyleEncoder": Fork(
        "FeatureStyleEncoder/pixel2style2pixel",
        "models.stylegan2.model",
        call=f"G([z], features_in=[None] * 5 + [{FEATURES}] + [None] * 12, feature_scale=0.5)[0]",
    ),
    "FeatureStyleEncoder-features": Fork(
        "FeatureStyleEncoder/pixel2style2pixel", "models.stylegan2.model", call="G([z], return_features=True)[1][5]"
    ),
    "FreezeG": Fork("FreezeG/stylegan2", "model"),
    "GET3D": Fork(
        "GET3D",
        "training.geometry_predictor",
        "SynthesisNetwork(512, size, 3)",
        "G(z[:, None].repeat(1, G.num_ws, 1))",
    ),
    "few-shot": Fork("few-shot-gan-adaptation", "model"),
    "GPEN": Fork(
        "GPEN/face_model",
        "gpen_model",
        "Generator(size, 512, 2, device='cuda')",
        "G([z], noise=[z.new_ones(len(z), G.channels[s], s, s) "
        "for s in sorted([*G.channels] * 2)[1:] if s <= size])[0]",
        is_fused=False,
    ),
    "HairCLIP": Fork("HairCLIP", "models.stylegan2.model"),
    "HairCLIPv2": Fork("HairCLIPv2", "models.stylegan2.model"),
    "HFGI": Fork("HFGI", "models.stylegan2.model", call="G([z], None)[0]"),
    "HFGI-conditions": Fork("HFGI", "models.stylegan2.model", call="G([z], [z[:, :, None, None] / 4] * 2)[0]"),
    "hyperstyle": Fork("hyperstyle", "models.stylegan2.model"),
    "JoJoGAN": Fork("JoJoGAN", "model", call="G([z])"),
    "PTI": Fork("PTI", "models.StyleCLIP.models.stylegan2.model"),
    "SemanticStyleGAN": Fork(
        "SemanticStyleGAN",
        "models.semantic_stylegan",
        "SemanticGenerator(size, coarse_size=size // 2, min_feat_size=size // 4)",
        is_fused=False,
    ),
    "StudioGAN": Fork(
        "PyTorch-StudioGAN/src",
        "models.stylegan2",
        "Generator(512, 0, 512, size, 3, type('MODEL', (), {'info_type': 'N/A'}))",
        NVIDIA[1],
    ),
    "StyleCLIP": Fork("StyleCLIP", "models.stylegan2.model"),
    "StyleCLIP-global": Fork("StyleCLIP/global_torch", "training.networks", NVIDIA[0], SYNTHESIS),
    "StyleGAN-Human": Fork("StyleGAN-Human", HUMAN, "Generator(512, 0, 512, size, True, 3)", NVIDIA[1]),
    "StyleGAN-Human-tall": Fork("StyleGAN-Human", HUMAN, "Generator(512, 0, 512, size, False, 3)", NVIDIA[1], False),
    "StyleGAN-Human-rosinality": Fork("StyleGAN-Human", "torch_utils.models"),
    "StyleGAN-nada": Fork("StyleGAN-nada/ZSSGAN", "model.sg2_model"),
    "StyleFeatureEditor": Fork("StyleFeatureEditor", "models.psp.stylegan2.model"),
    "StyleSDF": Fork(
        "StyleSDF",
        "model",
        "Decoder(type('Options', (), dict(size=size, style_dim=512, renderer_spatial_output_dim=16, lr_mapping=0.01, "
        "channel_multiplier=2, feature_encoder_in_channels=512, project_noise=False)))",
        f"G({FEATURES}, [z])[0]",
        is_fused=False,  # Only its convolutions and toRGB are.
        needs=("pytorch3d", "skimage", "trimesh"),
    ),
    "stylegan-xl": Fork(
        "stylegan-xl",
        "training.networks_stylegan3_resetting",
        "SynthesisNetwork(512, size, 3, conv_kernel=3, use_radial_filters=False)",
        "G(z[:, None].repeat(1, G.num_ws, 1))",
    ),
    "stylegan3-editing": Fork("stylegan3-editing", "models.stylegan3.networks_stylegan3", *NVIDIA),
    "swagan": Fork("stylegan2-pytorch", "swagan"),
    "VToonify": Fork("VToonify", "model.stylegan.model"),
}
PROGRAM = """
import json, fusedops
from {fork.module} import *
size, images = 64, []
G, z = families.disturb({fork.build}).cuda(), torch.randn(8, 512).cuda()
with fusedops.as_written():
    torch.manual_seed(0)
    wanted = {fork.call}
for _ in range(5):
    torch.manual_seed(0)
    images.append({fork.call})
from fusedops.networks.plans import Plan
from fusedops.networks.state import learned
planned = [each for each in G.modules() if isinstance(learned.outcomes.get(each), Plan)]
fused = {{layer for each in planned if not learned.outcomes[each].declined for layer in families.layers(each)}}
errors = [families.difference(image, wanted) for image in images]
print(json.dumps([fused == set(families.layers(G)), max(errors)]))
"""


@pytest.mark.parametrize("name", FORKS)
def test_a_fork(checkout, name):
    repository = checkout(FORKS[name].folder, (*NEEDS, *FORKS[name].needs))
    repository.needs_gpu()
    output = repository.execute(HELPERS + PROGRAM.format(fork=FORKS[name]), FUSEDOPS_QUIET="1")
    is_fused, error = json.loads(next(line for line in output.splitlines() if line.startswith(("[true", "[false"))))
    assert is_fused == FORKS[name].is_fused
    assert error < 3e-3
