import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]  # Extensions are built only on Linux.


@pytest.fixture
def buildable(tmp_path, monkeypatch):
    """The cache of objects is empty, and the GPU is named."""
    if int((torch.version.cuda or "0").split(".")[0]) < 11:
        pytest.skip("needs torch for CUDA 11 or later")
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "objects"))
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")


class Venv:
    """A new environment that sees the packages of this one."""

    def __init__(self, folder):
        venv.create(folder, symlinks=True)
        self.python = folder / "bin" / "python"
        self.site = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
        borrowed = [os.path.abspath(entry) for entry in sys.path]
        (self.site / "borrowed.pth").write_text(f"import sys; sys.path += {borrowed!a}\n")

    def run(self, *arguments, cwd=None, **variables):
        variables = {**os.environ, **{name: str(value) for name, value in variables.items()}}
        command = [self.python, *map(str, arguments)]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run(command, cwd=cwd or self.site.parent, env=variables, check=False, **options)

    def output(self, *arguments, **options):
        result = self.run(*arguments, **options)
        assert result.returncode == 0, result.stdout
        return result.stdout.strip()

    def fusedops(self, *arguments, **options):
        return self.output("-m", "fusedops", *arguments, **options)

    def failure(self, *arguments, **options):
        result = self.run("-m", "fusedops", *arguments, **options)
        assert result.returncode, result.stdout
        return result.stdout


@pytest.fixture
def fresh(buildable, tmp_path):
    return Venv(tmp_path / "venv")


@pytest.fixture
def shell(buildable, tmp_path):
    """Runs shell code in a folder with these files, under `fusedops run --build`."""

    def run(code, files=(), **variables):
        folder = tmp_path / "project"
        for name, text in dict(files).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        folder.mkdir(exist_ok=True)
        command = [sys.executable, "-m", "fusedops", "run", "--build", "sh", "-ec", code]
        variables = {**os.environ, **{name: str(value) for name, value in variables.items()}}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.run(command, cwd=folder, env=variables, check=False, **options)

    return run
