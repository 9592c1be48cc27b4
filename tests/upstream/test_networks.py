"""Accelerated generators: the real networks and their scripts."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import output_of
from tests.networks import versions
from tests.upstream.test_nvidia_family import NEEDS

ROOT = Path(__file__).resolve().parents[2]
HOMES = {"ada": "stylegan2-ada-pytorch", "rosinality": "stylegan2-pytorch"}
FAMILIES = ["ada", "stylegan2", "stylegan3-t", "stylegan3-r", "rosinality"]
DENOISERS = {
    "score_sde": ("score_sde_pytorch", ["ml_collections"]),
    "cld": ("CLD-SGM", []),
    "ddgan": ("denoising-diffusion-gan", []),
    "sgmse": ("sgmse", []),
}
HELPERS = f"""
import sys, torch
sys.path.append({str(ROOT)!r})
from tests.networks import families
"""


def open_family(checkout, family, *needs):
    repository = checkout(HOMES.get(family, "stylegan3"), (*NEEDS, *needs))
    repository.needs_gpu()
    return repository


def run_suite(repository, family, path):
    options = ["--import-mode=append", "-p", "no:cacheprovider", "-q", "--tb=short", "-m", "gpu", "--family", family]
    code = f"import pytest; raise SystemExit(pytest.main({[str(ROOT / path), *options]}))"
    assert " passed" in repository.execute(code)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_suite_of_networks_on_the_real_one(checkout, family):
    run_suite(open_family(checkout, family), family, "tests/networks")


@pytest.mark.parametrize("family", DENOISERS)
def test_the_suite_of_denoisers_on_the_real_one(checkout, family):
    repository = checkout(*DENOISERS[family])
    repository.needs_gpu()
    run_suite(repository, family, "tests/networks/test_diffusion.py")


@pytest.mark.parametrize("family", DENOISERS)
def test_scan_knows_the_denoisers(checkout, family):
    report = json.loads(output_of("-m", "fusedops", "scan", checkout(DENOISERS[family][0]).source, "--json"))
    networks = [entry for entry in report["networks"] if entry["name"].startswith("NCSNpp")]
    assert networks
    assert all(entry["accelerated"] for entry in networks)


def compare_runs(repository, command, pattern, read, before=None):
    """Run the command as written and accelerated. It writes 8-bit pictures."""
    results = []
    for switch in ("0", "1"):
        output = repository.run(command, before, FUSEDOPS_ACCELERATE=switch, FUSEDOPS_LOG="1")
        assert ("is replayed as a CUDA graph" in output) == (switch == "1"), output
        assert "runs as written" not in output
        results.append(np.stack([read(file) for file in sorted(repository.root.glob(pattern))]).astype(float))
    assert results[0].std() > 5
    return np.abs(results[1] - results[0])


def write_pickle(repository, family):
    repository.execute_without_fusedops(
        f"{HELPERS}import pickle; G = families.disturb(families.real({family!r}, True, 256, 128))\n"
        "pickle.dump(dict(G=G, D=G, G_ema=G), open('G.pkl', 'wb'))"
    )


@pytest.mark.parametrize("family", FAMILIES[:4])
def test_pictures_from_a_pickle(checkout, family):
    imageio = pytest.importorskip("imageio.v3")
    repository = open_family(checkout, family)
    write_pickle(repository, family)
    script = "generate.py" if family == "ada" else "gen_images.py"
    command = f"{script} --network=G.pkl --seeds=0-5 --trunc=0.7 --outdir=out"
    command += " --rotate=20 --translate=0.1,0.2" * ("stylegan3" in family)
    gaps = compare_runs(repository, command, "out/*.png", imageio.imread)
    assert gaps.mean() < 0.25
    assert gaps.max() <= 4


@pytest.mark.parametrize("family", ["stylegan2", "stylegan3-r"])
def test_a_video_from_a_pickle(checkout, family):
    imageio = pytest.importorskip("imageio.v2")
    repository = open_family(checkout, family, "imageio_ffmpeg")
    write_pickle(repository, family)
    command = "gen_video.py --network=G.pkl --seeds=0-1 --w-frames=6 --output=film.mp4"
    gaps = compare_runs(repository, command, "film.mp4", lambda file: list(imageio.get_reader(file).iter_data()))
    assert gaps.shape[1] == 12
    assert gaps.mean() < 3  # The codec is lossy.


def test_pictures_from_a_checkpoint(checkout):
    imageio = pytest.importorskip("imageio.v3")
    repository = open_family(checkout, "rosinality", "torchvision")
    (repository.root / "sample").mkdir(exist_ok=True)
    repository.execute_without_fusedops(
        f"{HELPERS}from torch.utils import cpp_extension; cpp_extension.load = lambda *_, **__: None; import model\n"
        "torch.save({'g_ema': families.disturb(model.Generator(128, 512, 8)).state_dict()}, 'G.pt')"
    )
    command, seeded = (
        "generate.py --size 128 --pics 6 --truncation 0.7 --ckpt G.pt",
        "import torch; torch.manual_seed(0)",
    )
    gaps = compare_runs(repository, command, "sample/0*.png", imageio.imread, seeded)
    assert gaps.mean() < 0.25
    assert gaps.max() <= 4


@pytest.mark.parametrize(
    ("folder", "file", "unknown"),
    [
        ("DragGAN", "training/networks_stylegan2.py", []),
        ("StyleGAN-Human", "training_scripts/sg2/training/networks.py", ["SynthesisBlock", "SynthesisNetwork"]),
    ],
)
def test_scan_names_the_changed_methods(checkout, folder, file, unknown):
    report = json.loads(output_of("-m", "fusedops", "scan", checkout(folder).source, "--json"))
    entries = [entry for entry in report["networks"] if entry["file"] == file]
    as_written = [entry["name"].partition(".")[0] for entry in entries if not entry["accelerated"]]
    assert [name for name in as_written if name.startswith("Synthesis")] == unknown
    assert len(entries) == 13


def test_the_record_of_versions_is_that_of_the_real_methods(checkout):
    from fusedops.diagnosis import files

    recorded, found = versions.recorded(), set()
    for repository in {version.repository for version in recorded}:
        for source in files.sources(checkout(repository).source, lambda *_: None):
            found |= {(name, digest, repository, *rest) for name, digest, *rest in versions.within(source.tree)}
    assert {version[1:] for version in recorded} <= found
