"""`fusedops.load` and `convert`, on the repositories' own files and against their readers. No GPU is needed."""

import pytest

from tests.helpers import RUN, python
from tests.upstream.test_networks import HELPERS, HOMES
from tests.upstream.test_nvidia_family import NEEDS

COMPARE = f"""{HELPERS}
import fusedops, pickle
def compare(theirs, ours):
    z, c, images = torch.randn(2, theirs.z_dim).double(), torch.eye(2, theirs.c_dim), []
    for G in (theirs, ours):
        torch.manual_seed(1)
        ws = G.mapping(z, c, truncation_psi=0.5, truncation_cutoff=2)
        made = [G(z, c, truncation_psi=0.7, noise_mode=mode) for mode in ("const", "random", "none")]
        images.append(torch.cat([*made, G.synthesis(ws, noise_mode="const")]).contiguous())
    assert families.difference(images[1], images[0]) < 1e-4
def round_trip(G):
    with open("G.pkl", "wb") as file:
        pickle.dump(dict(G=G, D=G, G_ema=families.disturb(G), augment_pipe=None), file)
    compare(G, fusedops.load("G.pkl"))
"""
PROGRAMS = {
    "ada": """
from training.networks import Generator
for c_dim, layers, architecture in ((0, 8, "skip"), (10, 2, "skip"), (0, 2, "orig"), (0, 2, "resnet")):
    options = dict(channel_max=16, architecture=architecture, conv_clamp=256)
    round_trip(Generator(512, c_dim, 512, 32, 3, dict(num_layers=layers), options))
""",
    "stylegan2": """
from training.networks_stylegan2 import Generator
for c_dim, planes in ((0, 3), (10, 1)):
    round_trip(Generator(64, c_dim, 32, 32, planes, channel_max=16, fused_modconv_default="inference_only"))
""",
    "stylegan3-t": """
from training.networks_stylegan3 import Generator
for c_dim, options in ((0, {}), (10, {}), (0, dict(conv_kernel=1, use_radial_filters=True))):
    round_trip(Generator(64, c_dim, 64, 32, 3, channel_max=16, **options))
""",
}


@pytest.mark.parametrize("family", PROGRAMS)
def test_nvidias_pickles(checkout, family):
    repository = checkout(HOMES.get(family, "stylegan3"), NEEDS)
    assert "agree" in repository.execute(f"{COMPARE}{PROGRAMS[family]}print('agree')")


def test_tensorflows_pickles_against_legacy_py(checkout):
    program = """
import io, legacy
from fusedops import cli
from tests.checkpoints import files
for architecture, c_dim in (("skip", 0), ("skip", 3), ("orig", 0), ("resnet", 0)):
    synthesis = files.stylegan2.SynthesisNetwork([32, 16, 8], 16, 3, architecture)
    G = families.disturb(files.stylegan2.Generator(files.stylegan2.MappingNetwork(16, c_dim, 16, 6, 2), synthesis))
    options = dict(latent_size=16, dlatent_size=16, label_size=c_dim, resolution=16, fmap_base=64, mapping_layers=2)
    content = files.tensorflow(G, architecture=architecture, conv_clamp=2, mapping_lrmul=0.02, **options)
    open("G.pkl", "wb").write(content)
    theirs = legacy.convert_tf_generator(legacy._LegacyUnpickler(io.BytesIO(content)).load()[2])
    compare(theirs, fusedops.load("G.pkl"))
    assert cli.main(["convert", "G.pkl", "--to", "state-dict", "--force"]) == 0
    torch.testing.assert_close(torch.load("G.pt"), theirs.state_dict(), rtol=0, atol=0)
print("agree")
"""
    assert "agree" in checkout("stylegan3", NEEDS).execute(COMPARE + program)


def test_rosinalitys_checkpoints_both_ways(checkout):
    program = """
import argparse, model
from fusedops import cli
G, z = families.disturb(model.Generator(16, 512, 8)), torch.randn(2, 512)
optimizer = torch.optim.Adam(G.parameters())
torch.save(dict(g_ema=G.state_dict(), g_optim=optimizer.state_dict(), args=argparse.Namespace(size=16)), "G.pt")
want = G([z], randomize_noise=False)[0]
assert families.difference(fusedops.load("G.pt")(z, None, noise_mode="const"), want) < 1e-5
assert cli.main(["convert", "G.pt", "again.pt"]) == 0
torch.testing.assert_close(torch.load("again.pt")["g_ema"], G.state_dict(), rtol=0, atol=0)
"""
    output = checkout("stylegan2-pytorch", NEEDS).execute(COMPARE + program)
    assert "Generator(16, 512, 8, channel_multiplier=2)" in output


def test_convert_weight_py_names_the_cure(checkout):
    arguments = "convert_weight.py", "--repo", checkout("stylegan2").root, "G.pkl"
    result = python(*RUN, *arguments, cwd=checkout("stylegan2-pytorch", (*NEEDS, "torchvision")).root)
    assert "`fusedops convert FILE.pkl`" in result.stderr
