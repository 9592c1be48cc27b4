"""Installs conda-forge's packages into a folder, with no conda and no root."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
from pathlib import Path
from typing import Any, Sequence

from fusedops.toolchain import conda_settings, pypi
from fusedops.toolchain.cache import cached
from fusedops.toolchain.commands import run

RATTLER_NEEDS = (3, 8)  # The oldest Python that py-rattler, which does the work, has a release for.
REQUIREMENTS = ("py-rattler<=0.30.0",)  # The extra `build`. pip takes the last release for its Python.
_ATTEMPTS = 3  # A toolchain is dozens of downloads, and one dropped connection should not end a build.


def _install(prefix: Path, specs: Sequence[str], python: str, settings: dict[str, Any]) -> None:
    if python == sys.executable and importlib.util.find_spec("rattler"):
        packages = os.environ.get("PYTHONPATH", "")
    else:
        recipe = REQUIREMENTS, sys.version, os.path.realpath(python)
        packages = str(cached("rattler", recipe, lambda folder: pypi.install_into(folder, REQUIREMENTS, python)))
    # A mirror's URL may hold a password, so it stays off the command line.
    variables = {"PYTHONPATH": packages, "FUSEDOPS_CHANNEL": conda_settings.channel(settings)}
    variables.update(conda_settings.network_variables(settings))
    for retries_left in reversed(range(_ATTEMPTS)):
        try:
            run(python, Path(__file__).with_name("conda_install.py"), prefix, *specs, env=variables)
            return
        except SystemExit:
            if not retries_left:
                raise
            print("    trying again", flush=True)
            shutil.rmtree(prefix, ignore_errors=True)


def _settings(python: str) -> dict[str, Any]:
    """With no conda on the machine, micromamba is fetched to read them, through what the variables alone say."""
    program = conda_settings.users_program()
    alias = {"channel_alias": os.environ.get("CONDA_CHANNEL_ALIAS")}
    if program is None:
        if alias["channel_alias"] or sys.platform != "linux":
            return alias
        prefix = cached("micromamba", (), lambda folder: _install(folder, ["micromamba>=2"], python, {}))
        program = str(prefix / "bin" / "micromamba")
    return {**conda_settings.read(program), "program": program, **(alias if alias["channel_alias"] else {})}


def install_packages(prefix: Path, specs: Sequence[str], python: str = sys.executable) -> None:
    settings = _settings(python)
    if "*****" in str([conda_settings.channel(settings), settings.get("proxy_servers")]):
        # micromamba hides a password or token from us, so it must do the fetching.
        platform = ["--platform", "win-64"] if specs[0] == "--platform=win-64" else []
        options = ["--yes", "--quiet", "--prefix", str(prefix), "--channel", "conda-forge", *platform]
        run(settings["program"], "create", *options, *specs[bool(platform) :])
    else:
        _install(prefix, specs, python, settings)


def prefix_with(name: str, *specs: str) -> Path:
    """A cached folder that has these packages."""
    return cached(name, specs, lambda folder: install_packages(folder, specs))
