"""Five programs whose users reported build errors, from an empty environment, with today's libraries.

Each installs what its README asks for, and then runs the README's commands. Nothing may be compiled.
"""

import os
import re
import shlex
import subprocess

import pytest
import torch

from ci import environments
from fusedops.networks.families.stylegan2 import plain
from tests.checkpoints import files
from tests.helpers import RUN
from tests.networks import families
from tests.upstream import test_apex_family, test_diffusion_family, test_nvidia_family

NVIDIAS_LIBRARIES = "click requests tqdm pyspng ninja imageio-ffmpeg==0.4.3"


@pytest.fixture(scope="module")
def wheel(request):
    if not (request.config.getoption("--checkouts") and "FUSEDOPS_TEST_WHEEL" in os.environ):
        pytest.skip("needs --checkouts DIR, and a wheel to install in FUSEDOPS_TEST_WHEEL")
    return os.environ["FUSEDOPS_TEST_WHEEL"]


def _environment(folder, interpreter, *requirements):
    subprocess.run([interpreter, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin" / "python", "-m", "pip", "install", "--quiet", *requirements], check=True)
    return folder


@pytest.fixture(scope="module")
def with_torch(wheel, tmp_path_factory):
    """The wheel brings the newest torch, which is too large to install for each test."""
    return _environment(tmp_path_factory.mktemp("torch"), environments.interpreter("current"), wheel)


@pytest.fixture
def newcomer(checkout, with_torch, tmp_path):
    def open_copy(name):
        environments.make_venv(tmp_path / "venv", environments.interpreter("current"), [with_torch])
        return checkout(name).within(tmp_path / "venv")

    yield open_copy
    assert not list(tmp_path.glob("cache/toolchain*"))


def test_cld_sgm(newcomer):
    repository = newcomer("CLD-SGM")
    advice = repository.python("-m", "fusedops", "install", "-r", "requirements.txt").stderr
    assert "leave out the lines of TensorFlow and its relatives" in advice
    file = repository.root / "requirements.txt"
    file.write_text(re.sub(r"(?m)^(tensorflow|jax).*", "", file.read_text()))
    repository.install("-r requirements.txt six")  # It relied on TensorFlow to bring that.
    # main.py imports these only in its workers, which need a GPU.
    (repository.root / "imports.py").write_text(
        "import run_lib; run_lib.tensorboard.SummaryWriter().add_scalar('x', 1)"
    )
    repository.run("imports.py")
    test_diffusion_family.train_resume_and_sample(repository)


def test_apex(newcomer):
    repository = newcomer("apex")
    readme = "-m", "pip", "install", "-v", "--no-build-isolation", "."
    refusal = repository.python(*RUN, *readme, APEX_CPP_EXT=1, APEX_CUDA_EXT=1).stderr
    assert "`import apex` already works with nothing built" in refusal
    repository.install("--no-build-isolation .")
    repository.root = repository.scratch  # So that it is the installed one that is imported.
    test_apex_family.take_a_step(repository)


def test_diffusion_gan(newcomer):
    repository = newcomer("Diffusion-GAN/diffusion-stylegan2")
    repository.install(NVIDIAS_LIBRARIES)
    repository.install_what_scan_names()
    repository.run("train.py --help")
    test_nvidia_family.make_data(repository)
    test_nvidia_family.generate(
        repository, "generate.py", test_nvidia_family.train_and_resume(repository, "--batch=64")
    )


def test_stylegan3(newcomer):
    repository = newcomer("stylegan3")
    repository.install("numpy click pillow scipy requests tqdm ninja matplotlib imageio imageio-ffmpeg==0.4.3 psutil")
    repository.run("train.py --help")
    test_nvidia_family.make_data(repository)
    snapshot = test_nvidia_family.train_and_resume(
        repository, f"--cfg=stylegan3-t {test_nvidia_family.SMALL_STYLEGAN3}"
    )
    test_nvidia_family.generate(repository, "gen_images.py", snapshot)


def test_convert_weight_py(newcomer, checkout):
    repository = newcomer("stylegan2-pytorch")
    repository.install("torchvision tqdm")
    G = families.disturb(
        plain.Generator(plain.MappingNetwork(512, 0, 512, 6, 8), plain.SynthesisNetwork([512] * 3, 512, 3))
    )
    (repository.root / "G.pkl").write_bytes(files.tensorflow(G, resolution=16))
    refusal = repository.python(*RUN, "convert_weight.py", "--repo", checkout("stylegan2").root, "G.pkl").stderr
    assert "`fusedops convert FILE.pkl`" in refusal
    assert repository.python("-m", "fusedops", "convert", "G.pkl").returncode == 0
    repository.execute("""
        import model, torch
        G = model.Generator(16, 512, 8)
        G.load_state_dict(torch.load("G.pt")["g_ema"])
        torch.save(G([torch.ones(1, 512)], randomize_noise=False)[0].detach(), "image.pt")
    """)
    want = G(torch.ones(1, 512), None, noise_mode="const")
    assert families.difference(torch.load(repository.root / "image.pt"), want) < 1e-4


def test_doctors_command_cures_a_torch_from_before_1_7(checkout, wheel, tmp_path):
    old = "torch==1.4.0", "torchvision==0.5.0", wheel
    repository = checkout("stylegan2-pytorch").within(
        _environment(tmp_path / "venv", environments.interpreter("oldest"), *old)
    )
    assert "`fusedops doctor` has the cure" in repository.python(*RUN, "-c", "import model").stderr
    report = repository.python("-m", "fusedops", "doctor").stdout
    _, *command = shlex.split(re.search(r"torch 1.4.0 is too old.*\n(.*)", report).group(1))
    assert repository.python(*command).returncode == 0
    repository.execute("import model, torch, torchvision; model.Generator(8, 8, 1)([torch.ones(1, 8)])")
