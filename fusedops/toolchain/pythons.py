"""Gets a Python that is new enough for the build scripts, starting from one that may be as old as 3.7."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

NEEDED = (3, 11)
RATTLER = "py-rattler<=0.30.0"  # It installs conda-forge's packages. pip takes the last release for its Python.
_RATTLER_NEEDS = (3, 8)


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fusedops"
    return Path(os.environ.get("FUSEDOPS_CACHE") or default).absolute()


def _on_path(oldest: tuple[int, int]) -> str | None:
    """Each is started once, because a version manager keeps programs on PATH that only print an error."""
    for program in filter(None, (shutil.which(f"python3.{minor}") for minor in range(oldest[1], 20))):
        if subprocess.run([program, "-c", "import venv"], capture_output=True, check=False).returncode == 0:
            return program
    return None


def _conda() -> str | None:
    return os.environ.get("CONDA_EXE") or next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)


def can_provide() -> bool:
    return bool(sys.version_info >= _RATTLER_NEEDS or _conda() or _on_path(_RATTLER_NEEDS))


def provide(installer: Path) -> str | None:
    """A Python on PATH, or else one from conda-forge, in the cache. `installer` is the script that uses py-rattler."""
    found = _on_path(NEEDED)
    if found or not can_provide():
        return found
    prefix, specs = cache_root() / "python-for-scripts", ["python={}.{}".format(*NEEDED), "pip"]
    if not (prefix / ".complete").exists():
        print(f"==> Setting up a newer Python for the build scripts in {prefix}", flush=True)
        shutil.rmtree(prefix, ignore_errors=True)
        helper = sys.executable if sys.version_info >= _RATTLER_NEEDS else _on_path(_RATTLER_NEEDS)
        if helper is None:
            subprocess.check_call([str(_conda()), "create", "-y", "-p", str(prefix), "-c", "conda-forge", *specs])
        else:
            with tempfile.TemporaryDirectory() as packages:
                subprocess.check_call([helper, "-m", "pip", "install", "-q", "--target", packages, RATTLER])
                variables = {**os.environ, "PYTHONPATH": packages}
                subprocess.check_call([helper, str(installer), str(prefix), *specs], env=variables)
        (prefix / ".complete").touch()
    return str(prefix / ("python.exe" if sys.platform == "win32" else "bin/python"))
