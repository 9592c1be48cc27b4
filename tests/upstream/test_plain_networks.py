"""Our plain networks, with a repository's weights, give that repository's results. No GPU is needed."""

import pytest

from tests.upstream.test_networks import HELPERS, HOMES
from tests.upstream.test_nvidia_family import NEEDS

COMPARE = """
def compare(theirs, ours, call):
    ours.load_state_dict(families.disturb(theirs).state_dict())
    torch.manual_seed(1)
    want = call(theirs)
    torch.manual_seed(1)
    assert families.difference(call(ours).contiguous(), want.contiguous()) < 1e-4
z, c, images = torch.randn(4, 64), torch.eye(4, 5), torch.randn(8, 3, 16, 16)
generate = lambda G: G(z, c, truncation_psi=0.7, truncation_cutoff=3)
"""
PROGRAMS = {
    "stylegan2": """
from training import networks_stylegan2 as theirs
from fusedops.networks.families.stylegan2 import plain
for architecture in ("skip", "orig", "resnet"):
    synthesis = plain.SynthesisNetwork([32, 16, 8], 64, 3, architecture, 2)
    ours = plain.Generator(plain.MappingNetwork(64, 5, 64, 6, 8), synthesis)
    G = theirs.Generator(64, 5, 64, 16, 3, channel_base=128, architecture=architecture, conv_clamp=2)
    compare(G, ours, generate)
compare(theirs.Discriminator(0, 16, 3, channel_base=128), plain.Discriminator([32, 16, 8]), lambda D: D(images, None))
""",
    "stylegan3-t": """
from training import networks_stylegan3
from fusedops.networks.families.stylegan2.plain import Generator, MappingNetwork
from fusedops.networks.families.stylegan3 import plain
for options in ({}, {"conv_kernel": 1, "use_radial_filters": True}):
    G = networks_stylegan3.Generator(64, 5, 64, 32, 3, channel_max=12, num_layers=5, **options)
    first, layers = G.synthesis.input, [(name, getattr(G.synthesis, name)) for name in G.synthesis.layer_names]
    shapes = [
        plain.LayerShape(name, each.out_channels, each.conv_kernel, each.in_size, (each.up_factor, each.down_factor),
                         (each.up_filter, each.down_filter), each.padding, False)
        for name, each in layers
    ]
    band = plain.InputShape(first.channels, first.size, first.sampling_rate, first.bandwidth)
    synthesis = plain.SynthesisNetwork(band, shapes, 64, 256, 0.25)
    compare(G, Generator(MappingNetwork(64, 5, 64, 7, 2), synthesis), generate)
""",
    "rosinality": """
import model
from fusedops.networks.families.rosinality import plain
mix = lambda G: G([z, -z], inject_index=2, truncation=0.7, truncation_latent=z[:1])[0]
compare(model.Generator(16, 64, 2), plain.Generator([512] * 3, 64, 2), mix)
compare(model.Discriminator(16), plain.Discriminator([512] * 3), lambda D: D(images))
""",
}


@pytest.mark.parametrize("family", PROGRAMS)
def test_the_same_results(checkout, family):
    repository = checkout(HOMES.get(family, "stylegan3"), NEEDS)
    assert "agree" in repository.execute(f"{HELPERS}{COMPARE}{PROGRAMS[family]}print('agree')")
