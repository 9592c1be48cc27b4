import io
import os
import pickle
import zipfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusedops
from fusedops import cli
from fusedops.checkpoints import CheckpointError
from fusedops.networks.families.rosinality import plain as rosinality
from tests.checkpoints import files
from tests.helpers import RUN, python
from tests.networks import families
from tests.networks.families import assert_same


@pytest.fixture
def load(tmp_path):
    def from_bytes(content):
        (tmp_path / "network.pkl").write_bytes(content)
        return fusedops.load(tmp_path / "network.pkl")

    return from_bytes


def saved(content, **options):
    file = io.BytesIO()
    torch.save(content, file, **options)
    return file.getvalue()


def assert_same_images(got, want):
    z, c = torch.randn(2, 16), torch.eye(2, want.c_dim)
    images = []
    for network in (got, want):
        torch.manual_seed(1)
        images.append([network(z, c, truncation_psi=0.7, noise_mode=mode) for mode in ("const", "random")])
    assert_same(torch.cat(images[0]), torch.cat(images[1]))
    assert not got.training
    assert not any(parameter.requires_grad for parameter in got.parameters())


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
@pytest.mark.parametrize("name", ["stylegan2", "stylegan3-r"])
def test_a_pickle_of_nvidias(load, name, protocol):
    network = families.build(name, False, "cpu")
    loaded = load(files.persistent(network, protocol=protocol))
    assert_same_images(loaded, network)
    assert_same_images(pickle.loads(pickle.dumps(loaded)), network)


def test_it_is_accelerated_on_the_device_that_it_moves_to(load, kernel_device, fused_without_tf32, capsys):
    network = load(files.persistent(files.stylegan2_generator())).to(kernel_device)
    network(torch.randn(2, 16, device=kernel_device), None)
    fusedops.explain(network)
    assert "Generator is wholly accelerated." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (("pattern * self.noise_strength", "pattern"), "its SynthesisLayer.forward differs"),
        (("4 * resample_filter", "resample_filter"), "its modulated_conv2d differs"),
        (("images: Tensor = self", "images: Tensor = 2 * self"), "its Generator.forward differs"),
        (
            ("class Generator(", "SynthesisLayer.forward = print\nclass Generator("),
            "neither a definition nor an import",
        ),
        (("class Generator(", "import other as bias_act\nclass Generator("), "imports other ops"),
        (("ToRGBLayer(nn.Module):", "ToRGBLayer(nn.Module):\n    def __call__(self): pass"), "defined in another way"),
    ],
)
def test_other_source_is_refused(load, edit, words):
    with pytest.raises(CheckpointError, match=f"network.pkl has .*{words}.*load_network_pkl"):
        load(files.persistent(files.stylegan2_generator(), edit))


def test_the_tutorials_code(tmp_path, monkeypatch, capsys):
    (tmp_path / "network.pkl").write_bytes(files.persistent(files.stylegan2_generator()))
    tutorial = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(tutorial.partition("```python\n")[2].partition("```")[0], names)
    assert names["images"].shape[:2] == (1, 3)
    assert capsys.readouterr().out.startswith("Generator is ")


def test_settings_that_our_networks_lack_are_refused(load):
    network = files.stylegan2_generator()
    network.synthesis.b8.conv0.resample_filter = torch.ones(3, 3)
    with pytest.raises(CheckpointError, match="not 4 x 4"):
        load(files.persistent(network))


@pytest.mark.parametrize(("architecture", "c_dim"), [("skip", 0), ("orig", 0), ("resnet", 3)])
def test_a_pickle_of_tensorflows(load, architecture, c_dim):
    network = files.stylegan2_generator(architecture, c_dim, clamp=1)
    content = files.tensorflow(network, conv_clamp=1, num_fp16_res=1, resolution_h=16, resolution_w=16, fmap_base=7)
    before = torch.get_rng_state()
    loaded = load(content)
    assert torch.equal(torch.get_rng_state(), before)
    assert [block.use_fp16 for block in loaded.synthesis.children()] == [False, False, True]
    assert_same_images(loaded, network)


def test_one_that_grew_progressively(load):
    network = files.stylegan2_generator("orig")
    assert_same_images(load(files.tensorflow(network, ("16x16/ToRGB", "ToRGB_lod0"))), network)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"resolution_h": 32}, "resolution_h=32"),
        ({"nonlinearity": "relu"}, "nonlinearity='relu'"),
        ({"attention": True}, "attention=True"),
        ({"lod": 1}, "had not finished growing"),
        ({"rename": ("Conv1/mod_weight", "Conv1/StyleMod/weight")}, "has the variable synthesis/8x8/Conv1/StyleMod"),
        ({"rename": ("8x8/Conv1/bias", "8x8/Conv1/offset")}, "it has no synthesis.b8.conv1.bias"),
    ],
)
def test_other_networks_of_tensorflows_are_refused(load, options, words):
    with pytest.raises(CheckpointError, match=words):
        load(files.tensorflow(files.stylegan2_generator(), **options))


def rosinalitys():
    return families.disturb(rosinality.Generator([12, 8, 5], 16, 2))


@pytest.mark.parametrize("is_zip", [False, True])
@pytest.mark.parametrize("prefix", ["", "module."])
def test_a_checkpoint_of_rosinalitys(load, is_zip, prefix):
    network, z, mean = rosinalitys(), torch.randn(2, 16), torch.randn(16)
    state = {prefix + name: tensor for name, tensor in network.state_dict().items()}
    loaded = load(saved({"g_ema": state, "latent_avg": mean}, _use_new_zipfile_serialization=is_zip))
    want = network([z], truncation=0.5, truncation_latent=mean, randomize_noise=False)[0]
    assert_same(loaded(z, None, truncation_psi=0.5, noise_mode="const"), want)


def test_one_without_noise_or_a_mean(load):
    network = rosinalitys()
    content = saved({name: tensor for name, tensor in network.state_dict().items() if "noises" not in name})
    first, second = load(content), load(content)
    assert_same_images(first, second)
    assert (first.mapping.w_avg - network.style(torch.randn(10_000, 16)).mean(0)).abs().max() < 0.1


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return os.mkdir, (str(self.file),)


class Within:
    def __init__(self, content):
        self.content = content

    def __reduce__(self):
        return torch.storage._load_from_bytes, (self.content,)


@pytest.mark.parametrize("pack", [pickle.dumps, saved, lambda trap: pickle.dumps(Within(pickle.dumps(trap)))])
def test_no_code_from_the_file_runs(load, tmp_path, pack):
    with pytest.raises(CheckpointError, match=r"needs \w+\.mkdir, and fusedops.load runs no code"):
        load(pack({"G_ema": Trap(tmp_path / "ran")}))
    assert not (tmp_path / "ran").exists()


def archive():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as made:
        made.writestr("network.pkl", "")
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html><title>Quota exceeded</title>", "is a web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\x1f\x8b\x08", "neither a .pkl nor a .pt"),
        (archive(), "Unpack it"),
        (pickle.dumps(3), "holds a int"),
        (saved({"weight": torch.ones(2)}), r"Its keys begin \['weight'\]"),
        (saved({"g_ema": {"to_rgb1.conv.modulation.weight": torch.ones(2, 2), "extra": 1}}), "has extra, which"),
        (saved({"G_ema": torch.ones(1).expand(1 << 30)}), "larger than its data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files(load, content, words):
    with pytest.raises(CheckpointError, match=f"network.pkl .*{words}"):
        load(content)


@pytest.mark.parametrize("kind", ["persistent", "tensorflow", "zip", "stream"])
def test_a_download_that_was_cut_off(load, kind):
    if kind in ("zip", "stream"):
        content = saved(rosinalitys().state_dict(), _use_new_zipfile_serialization=kind == "zip")
    else:
        content = getattr(files, kind)(files.stylegan2_generator())

    @settings(max_examples=25)
    @given(st.integers(2, len(content) - 1))
    def cut(length):
        with pytest.raises(CheckpointError, match=f"is cut off or damaged: it has {length:,} bytes"):
            load(content[:length])

    cut()


def test_an_address_and_a_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError, match="Download it first"):
        fusedops.load("https://example.com/network.pkl")
    with pytest.raises(FileNotFoundError, match="nothing"):
        fusedops.load(tmp_path / "nothing.pkl")


def test_converting(tmp_path, monkeypatch, capsys):
    network, z = files.stylegan2_generator(clamp=256), torch.randn(2, 16)
    (tmp_path / "my net.pkl").write_bytes(files.tensorflow(network, conv_clamp=256))
    monkeypatch.chdir(tmp_path)
    assert cli.main(["convert", "my net.pkl"]) == 0
    assert "[12, 8, 5]" in capsys.readouterr().out
    checkpoint, theirs = torch.load("my net.pt"), rosinalitys()
    theirs.load_state_dict(checkpoint["g_ema"])
    images = theirs([z], truncation=0.5, truncation_latent=checkpoint["latent_avg"], randomize_noise=False)[0]
    assert_same(images, network(z, None, 0.5, noise_mode="const"))

    assert cli.main(["convert", "my net.pt", "new/state.pt", "--to", "State_Dict"]) == 0
    state = torch.load("new/state.pt")
    assert all(torch.allclose(state[name], tensor, atol=1e-6) for name, tensor in network.state_dict().items())


@pytest.mark.parametrize("arguments", [["a.pkl"], ["a.pt"], ["a.pt", "a.pt", "--force"]])
def test_converting_replaces_nothing_unasked(tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.pt").write_text("mine")
    with pytest.raises(SystemExit):
        cli.main(["convert", *arguments])
    assert (tmp_path / "a.pt").read_text() == "mine"


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: files.stylegan2_generator("orig"), "has the architecture 'orig'"),
        (lambda: files.stylegan2_generator(c_dim=2), "is conditional"),
        (lambda: families.build("stylegan3-t", False, "cpu"), "is a StyleGAN3"),
    ],
)
def test_what_rosinalitys_generator_cannot_hold(tmp_path, capsys, make, words):
    (tmp_path / "a.pkl").write_bytes(files.persistent(make()))
    assert cli.main(["convert", str(tmp_path / "a.pkl"), str(tmp_path)]) == 1
    assert f"a.pkl {words}" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["a.pkl"]


@pytest.mark.parametrize("kind", ["persistent", "tensorflow"])
def test_a_failure_of_pickle_names_the_cure(tmp_path, kind):
    (tmp_path / "a.pkl").write_bytes(getattr(files, kind)(files.stylegan2_generator()))
    result = python(*RUN, "-c", "import pickle; pickle.load(open('a.pkl', 'rb'))", cwd=tmp_path)
    assert "ModuleNotFoundError: No module named" in result.stderr
    assert "`fusedops.load(path)` returns its generator" in result.stderr
    probes = "import importlib.util, json; json.loads('1'); assert not importlib.util.find_spec('dnnlib')"
    errors = python(*RUN, "-c", f"{probes}\nimport torch_utils").stderr
    assert errors.splitlines()[-1] == "ModuleNotFoundError: No module named 'torch_utils'"


def test_so_does_a_failure_of_nvidias_tensorflow_library(tmp_path):
    (tmp_path / "dnnlib/tflib").mkdir(parents=True)
    (tmp_path / "dnnlib/tflib/__init__.py").write_text("import tensorflow.contrib")
    assert "`fusedops convert FILE.pkl`" in python(*RUN, "-c", "from dnnlib import tflib", cwd=tmp_path).stderr
    (tmp_path / "dnnlib/__init__.py").write_text("import a_package_that_it_needs")
    for script in ("convert_weight.py", "train.py"):
        (tmp_path / script).write_text("import dnnlib")
        assert ("fusedops convert" in python(*RUN, script, cwd=tmp_path).stderr) == (script == "convert_weight.py")
