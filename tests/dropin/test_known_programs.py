"""The repairs that wait for a program to show known content."""

import importlib.util
import io
import textwrap

import numpy as np
import pytest

from fusedops.dropin import repairs
from tests import repositories
from tests.helpers import RUN, needs_libraries, output_of, python

KNOWN = "import torch\ndef modulated_conv2d(): pass\n"


@pytest.fixture
def run(tmp_path):
    def script(code, is_known=True, **files):
        repositories.write(tmp_path, {**files, "main.py": KNOWN * is_known + textwrap.dedent(code)})
        return python(*RUN, "main.py", cwd=tmp_path)

    return script


METRICS = """
    import importlib.util, sys
    import tensorflow_gan.eval as tfgan, tensorflow_hub as hub, jax
    from dlib import shape_predictor
    @jax.jit
    def score(images, resize=tfgan.resize): pass
    inception = hub.load("address")
    assert importlib.util.find_spec("tensorflow_hub") is None and "jax" not in sys.modules
    try:
        import jax
        sys.exit("a probe found it")
    except ImportError:
        print("started")
"""


@pytest.mark.skipif(importlib.util.find_spec("jax") is not None, reason="needs an environment without JAX")
@pytest.mark.parametrize(
    "use", ["score(1)", "inception(1)", "shape_predictor('file')", "tfgan.fid(1)", "bool(hub.flag)"]
)
def test_an_absent_or_broken_package_fails_at_its_first_use(run, use):
    result = run(f"{METRICS}    {use}\n", **{"tensorflow_gan.py": "raise AttributeError('too new')"})
    assert result.stdout == "started\n"
    assert "ImportError: This step uses" in result.stderr
    assert ("too new" in result.stderr) == use.startswith("tfgan")


def test_other_programs_and_other_packages_fail_at_once(run):
    assert "No module named 'dlib'" in run("import torch, dlib", is_known=False).stderr
    assert "No module named 'dlibrary'" in run("import dlib\nimport dlibrary").stderr


def test_tensorflow_is_told_to_share_the_gpu(run):
    code = "import os, torch; print(os.environ.get('TF_FORCE_GPU_ALLOW_GROWTH'))"
    assert (run(code).stdout, run(code, is_known=False).stdout) == ("true\n", "None\n")


@pytest.mark.parametrize("switch", ["0", "1"])
def test_tf32_is_kept_only_at_the_users_wish(run, monkeypatch, switch):
    monkeypatch.setenv("FUSEDOPS_KEEP_TF32", switch)
    code = """
        import torch
        cudnn = torch.backends.cudnn
        cudnn.allow_tf32 = False
        print(cudnn.allow_tf32)
        with cudnn.flags(allow_tf32=False):
            print(cudnn.allow_tf32)
    """
    result = run(code)
    assert result.stdout.split() == [str(switch == "1"), "False"]
    assert "fusedops" not in result.stderr


def test_a_broadcast_among_one(run):
    code = """
        import torch
        try:
            torch.distributed.barrier()
        except (AssertionError, RuntimeError, ValueError):
            print("a probe fails")
        torch.distributed.broadcast(torch.ones(1), 0), torch.distributed.barrier()
        gathered = [torch.zeros(1) for _ in range(torch.distributed.get_world_size())]
        torch.distributed.all_gather(gathered, torch.ones(1), async_op=False)
        print(torch.distributed.is_initialized(), gathered[torch.distributed.get_rank()].item())
    """
    assert run(code).stdout == "a probe fails\nFalse 1.0\n"
    assert run(code, is_known=False).stdout == "a probe fails\n"


def test_an_integer_as_the_default_of_a_boolean_option():
    pytest.importorskip("click")
    code = "import click; click.command()(click.option('--a', type=bool, default=1)(lambda a: print(a)))([])"
    assert output_of(*RUN, "-c", code) == "True"


def test_the_activation_of_an_efficientnets_stem():
    pytest.importorskip("timm")
    code = """
import timm, torch
model, x = timm.create_model("tf_efficientnet_lite0").eval(), torch.randn(1, 32, 4, 4) * 9
print(torch.allclose(model.act1(model.bn1(x)), torch.nn.functional.relu6(x), atol=1e-2))
"""
    assert output_of(*RUN, "-c", code) == "True"


def test_our_amp_fills_the_gap_in_a_real_apex(tmp_path):
    repositories.write(tmp_path, {"apex/__init__.py": "'real'", "apex/multi_tensor_apply/__init__.py": ""})
    code = (
        "import apex; from apex import amp; from apex.amp import scaler; print(apex.__doc__, amp.initialize.__module__)"
    )
    assert output_of(*RUN, "-c", code, cwd=tmp_path) == "real fusedops.dropin.apex_package.amp"
    assert "No module named 'apex.optimizers'" in python(*RUN, "-c", "import apex.optimizers", cwd=tmp_path).stderr


def pictures():
    random, ramp = np.random.RandomState(0), np.arange(512)
    smooth = 100 + 60 * np.sin(ramp[:, None, None] / 40 + np.arange(3)) * np.cos(ramp[:, None] / 25)
    photograph, pattern = smooth + 4 * random.randn(512, 512, 3), np.tile(random.rand(8, 8, 3) * 255, (64, 64, 1))
    # A pattern that the sample's bands miss, and a photograph that they miss.
    is_sampled = ((ramp - 64) % 128 < 12)[:, None, None]
    mixed = [np.where(is_sampled, *pair) for pair in ((photograph, pattern), (pattern, photograph), (0, pattern))]
    return [np.uint8(each) for each in (photograph, smooth, pattern, *mixed, photograph[..., 0])]


@needs_libraries
@pytest.mark.parametrize("index", range(7))
def test_a_png_has_the_same_pixels_and_is_at_most_a_quarter_larger(monkeypatch, index):
    from PIL import Image, PngImagePlugin

    def saved(**options):
        file = io.BytesIO()
        Image.fromarray(pixels).save(file, "PNG", **options)
        return file.getvalue()

    pixels = pictures()[index]
    usual, chosen = saved(), saved(compress_level=1)
    monkeypatch.setattr(PngImagePlugin, "_save", PngImagePlugin._save)
    monkeypatch.setitem(Image.SAVE, "PNG", Image.SAVE["PNG"])
    monkeypatch.setattr(repairs, "_started", {False})
    repairs.png.save_quickly(PngImagePlugin)
    assert saved() == usual
    monkeypatch.setattr(repairs, "_started", {True})
    assert np.array_equal(Image.open(io.BytesIO(saved())), pixels)
    assert len(saved()) <= 1.25 * len(usual)
    assert saved(compress_level=1) == chosen
    assert index != 0 or saved() != usual
