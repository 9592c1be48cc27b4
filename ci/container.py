"""The container route: builds a line's image, and tells cibuildwheel of it. What lines share is in pyproject.toml."""

from __future__ import annotations

import configparser
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from buildsys import ROOT
from ci import environments, image, matrix
from fusedops._settings import DEBIAN_MIRROR
from fusedops.toolchain import debian
from fusedops.toolchain.commands import run, step
from fusedops.toolchain.errors import BuildError
from fusedops.toolchain.targets import Target

PYTHON = "cp" + matrix.DATA["environments"]["current"]["python"].replace(".", "")
# All that the image is made from. An edit of any other file leaves the engine's cached layer good.
RECIPE = ("ci/__init__.py", "ci/image.py", "fusedops/__init__.py", "fusedops/_settings.py", "fusedops/toolchain/*.py")


class Image(NamedTuple):
    engine: str  # "docker" or "podman"
    name: str


def find_engine() -> str:
    installed = [name for name in ("docker", "podman") if shutil.which(name)]
    for name in installed:
        if subprocess.run([name, "info"], capture_output=True, check=False).returncode == 0:
            return name
    cause = f"`{installed[0]} info` cannot reach its engine" if installed else "neither is on PATH"
    raise BuildError(
        f"--container needs Docker or Podman, and {cause}.",
        "install or start one, or leave --container out to build on this machine.",
    )


def is_native() -> bool:
    return sys.platform == "linux"


def pinned_base(target: Target) -> str:
    """PyPA's manylinux image, at the digest that our cibuildwheel was released with."""
    pins = configparser.ConfigParser(inline_comment_prefixes="#")
    resources = environments.site_packages(environments.tools()) / "cibuildwheel" / "resources"
    pins.read(resources / "pinned_docker_images.cfg", encoding="utf-8")
    return pins[target.processor][matrix.DATA["platforms"][target.platform]["image"]]


def copy_recipe(folder: Path) -> None:
    for file in (file for pattern in RECIPE for file in ROOT.glob(pattern)):
        copy = folder / file.relative_to(ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def _mirrors(target: Target) -> dict[str, str]:
    named = {name: os.environ[name] for name in ("PIP_INDEX_URL", "CONDA_CHANNEL_ALIAS") if os.environ.get(name)}
    if target.line.nvcc_package:
        return named
    return {**named, DEBIAN_MIRROR.name: debian.mirrors()[0]}


def build_image(target: Target, engine: str, base: str | None = None) -> Image:
    name, mirrors = f"localhost/fusedops-manylinux-{target.line.name}-{target.processor}", _mirrors(target)
    # A mirror's URL may hold a password, so only its variable is named on the command line.
    arguments = [f"BASE={base or pinned_base(target)}", f"LINE={target.line.name}", *mirrors]
    options = ["--file", str(ROOT / "ci" / "Containerfile"), "--tag", name, *(f"--build-arg={a}" for a in arguments)]
    with step(f"Building the image {name}"), tempfile.TemporaryDirectory() as context:
        copy_recipe(Path(context))
        run(engine, "build", *options, context, env=mirrors)
    return Image(engine, name)


def arguments(target: Target) -> list[str]:
    return ["--only", f"{PYTHON}-manylinux_{target.processor}"]


def variables(target: Target, built: Image) -> dict[str, str]:
    inside = image.variables(target)
    return {
        "CIBW_CONTAINER_ENGINE": built.engine,
        f"CIBW_MANYLINUX_{target.processor.upper()}_IMAGE": built.name,
        "CIBW_ENVIRONMENT_LINUX": " ".join(f"{name}={shlex.quote(value)}" for name, value in inside.items()),
        "CIBW_REPAIR_WHEEL_COMMAND_LINUX": (
            f"auditwheel repair --plat {target.platform_tag} --only-plat --wheel-dir {{dest_dir}} {{wheel}}"
        ),
    }
