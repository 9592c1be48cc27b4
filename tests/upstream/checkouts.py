"""Runs a repository's own scripts under `fusedops run`, in a copy, with no compiler on PATH and no download."""

import hashlib
import importlib.util
import json
import os
import shutil
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.helpers import output_of, python

_STAND_INS = Path(__file__).with_name("stand_ins")
_FALLBACKS = (
    "Falling back to slow reference",
    "fusedops goes on without",
    "fusedops leaves the extension",
    "fusedops has stopped accelerating",
)


class Checkout:
    def __init__(self, source, scratch):
        self.source, self.scratch = source, scratch
        self.root = Path(
            shutil.copytree(source, scratch / source.name, symlinks=True, ignore=shutil.ignore_patterns(".git"))
        )
        self._interpreter = sys.executable
        self.variables = {
            "PATH": scratch / "no-programs",
            "HOME": scratch,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(_STAND_INS), os.environ.get("PYTHONPATH")])),
            "TORCH_HOME": scratch / "torch",
            "TORCH_EXTENSIONS_DIR": scratch / "extensions",
            "DNNLIB_CACHE_DIR": scratch / "dnnlib",
            "MPLBACKEND": "agg",
            "WANDB_MODE": "disabled",
        }

    def within(self, environment):
        """Commands then get the packages of this virtual environment and no others."""
        self._interpreter = environment / "bin" / "python"
        self.variables.update(PYTHONPATH=_STAND_INS, FUSEDOPS_CACHE=self.scratch / "cache")
        return self

    def python(self, *arguments, **variables):
        return python(*arguments, cwd=self.root, executable=self._interpreter, **{**self.variables, **variables})

    def install(self, arguments):
        result = self.python("-m", "fusedops", "install", *arguments.split())
        assert result.returncode == 0, result.stdout[-800:] + result.stderr[-2500:]

    def install_what_scan_names(self):
        report = json.loads(self.python("-m", "fusedops", "scan", ".", "--json").stdout)
        self.install(" ".join(entry["pip"] for entry in report["missing_imports"] if entry["pip"]))

    def needs(self, *modules):
        missing = [name for name in modules if importlib.util.find_spec(name) is None]
        if missing:
            pytest.skip(f"{self.source.name} needs {', '.join(missing)}; see tests/upstream/requirements.txt")
        return self

    def needs_gpu(self):
        if not torch.cuda.is_available():
            pytest.skip(f"the steps so far passed; the rest of {self.source.name} needs a CUDA GPU")

    def run(self, command, before=None, **variables):
        """`command` is split at spaces. `before` is code that fills in what a README leaves to the user."""
        words = command.split()
        if before:
            start = f"import runpy, sys; sys.argv = {words}; sys.path.insert(0, {os.path.dirname(words[0])!r})"
            words = ["-c", f"{start}\n{textwrap.dedent(before)}\nrunpy.run_path({words[0]!r}, run_name='__main__')"]
        return self._run(command, words, variables)

    def execute(self, code, **variables):
        return self._run("(code)", ["-c", textwrap.dedent(code)], variables)

    def execute_without_fusedops(self, code):
        output_of("-c", textwrap.dedent(code), cwd=self.root, PYTHONPATH=os.environ.get("PYTHONPATH", ""))

    def _run(self, label, words, variables):
        __tracebackhide__ = True
        start = time.monotonic()
        result = self.python("-m", "fusedops", "run", *words, **variables)
        output = result.stdout + result.stderr
        print(f"{time.monotonic() - start:4.0f} s  {label}")
        fallbacks = [line for line in output.splitlines() if any(sign in line for sign in _FALLBACKS)]
        if result.returncode or fallbacks:
            pytest.fail("\n".join([label, *fallbacks, result.stdout[-800:], result.stderr[-2500:]]), pytrace=False)
        assert not (self.scratch / "extensions").exists()
        return output

    def latest(self, pattern):
        found = sorted(self.root.glob(pattern))
        assert found, f"nothing matches {pattern}"
        return found[-1].relative_to(self.root)

    def images(self, folder, size, count=64):
        from PIL import Image

        (self.root / folder).mkdir(parents=True)
        coarse = np.random.RandomState(len(folder)).randint(0, 256, (count, 4, 4, 3), np.uint8)
        for index, pixels in enumerate(coarse):
            Image.fromarray(pixels).resize((size, size), Image.BICUBIC).save(self.root / folder / f"{index:08}.png")

    def assert_picture(self, pattern):
        from PIL import Image

        assert np.array(Image.open(self.root / self.latest(pattern))).std() > 0

    def save(self, value, path):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        torch.save(value, self.root / path)

    def cache_for_torch(self, name, state):
        """Random weights, where torch.hub would have put the download."""
        self.save(state, self.scratch / "torch/hub/checkpoints" / name)

    def cache_fid_inception(self):
        from torchvision import models

        network = models.inception_v3(num_classes=1008, aux_logits=False, init_weights=False)
        self.cache_for_torch("pt_inception-2015-12-05-6726825d.pth", network.state_dict())

    def cache_for_nvidia(self):
        """Small random feature detectors, where dnnlib would have put Inception and VGG."""
        ada = "https://nvlabs-fi-cdn.nvidia.com/stylegan2-ada-pytorch/pretrained/metrics/{}.pt"
        stylegan3 = "https://api.ngc.nvidia.com/v2/models/nvidia/research/stylegan3/versions/1/files/metrics/{}.pkl"
        folder = self.scratch / "dnnlib/downloads"
        folder.mkdir(parents=True)
        urls = [pattern.format(name) for pattern in (ada, stylegan3) for name in ("inception-2015-12-05", "vgg16")]
        files = [str(folder / f"{hashlib.md5(url.encode()).hexdigest()}_{url.rpartition('/')[2]}") for url in urls]
        self.execute(f"import random_detector; random_detector.save({files})")
        for file in files:  # DiffAugment's dnnlib has a folder for each URL.
            digest, _, name = Path(file).name.partition("_")
            (folder / digest).mkdir()
            shutil.copy(file, folder / digest / name)
