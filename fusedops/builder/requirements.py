"""Brings the Python packages that a project needs for building and that the environment lacks.

They are kept in the cache and come first on the build's path, so the environment is unchanged. torch and an installed
NumPy are never among them, whatever the project asks for: it must be built for those that it will run with.
"""

from __future__ import annotations

import contextlib
import subprocess
from pathlib import Path
from typing import Sequence

from fusedops.builder import environment, installing, tools
from fusedops.toolchain import cache, pypi
from fusedops.toolchain.commands import run
from fusedops.toolchain.errors import BuildError

# Old setup.py files import these without declaring them. Any other name is left to the user, since the project of that
# name may be a stranger's.
UNDECLARED = ("Cython", "cffi", "numpy", "psutil", "pybind11")


class Requirements:
    def __init__(self, python: str, abi: str, project: Path) -> None:
        self._python, self._abi, self._project = python, abi, project
        self.folders = [tools.build_packages(python, abi)]
        self.backend = ""

    def _fetch(self, wanted: list[str]) -> Path:
        def make(folder: Path) -> None:
            command, own = installing.pip_command(self._python)
            variables = {**pypi.NEUTRAL_SETTINGS, **own, "FUSEDOPS_KEEP": "numpy"}
            run(
                *command,
                "install",
                "--target",
                folder,
                "--prefer-binary",
                "--",
                *wanted,
                env=variables,
                show="Downloading",
            )
            folder.mkdir(exist_ok=True)

        # A script in its bin/ starts this Python.
        return cache.cached("requirements", (self._python, self._abi, wanted), make, f"Fetching {' '.join(wanted)}")

    def bring(self, also: Sequence[str] = ()) -> bool:
        """Those that pyproject.toml declares, and these. Returns whether any was missing and has been brought."""
        try:
            question = ["requirements", str(self._project), *also]
            self.backend, unmet = environment.ask(self._python, *question, env=environment.variables(*self.folders))
        except subprocess.SubprocessError as error:
            raise BuildError(f"{self._project}/pyproject.toml cannot be read ({error}).", "correct it.") from None
        before = list(self.folders)
        for wanted in [unmet] if unmet else []:
            try:
                self.folders.insert(0, self._fetch(wanted))
            except SystemExit:  # The project may build without the one that cannot be had. If not, its error says more.
                for each in wanted if len(wanted) > 1 else ():
                    with contextlib.suppress(SystemExit):
                        self.folders.insert(0, self._fetch([each]))
        return not set(self.folders) <= set(before)

    def bring_all(self) -> None:
        """A backend may ask for more, such as CMake. setuptools gets that for itself, and asking it runs setup.py."""
        setup = self._project / "setup.py"
        uses_scm = setup.is_file() and b"use_scm_version" in setup.read_bytes()  # Without it the version is 0.0.0.
        self.bring(["setuptools-scm"] * uses_scm)
        if not self.backend.startswith("setuptools."):
            with contextlib.suppress(subprocess.SubprocessError):
                question = "backend", self._project, "get_requires_for_build_wheel"
                self.bring(environment.ask(self._python, *question, env=self.variables()))

    def variables(self) -> dict[str, str]:
        given = environment.variables(*self.folders)
        programs = [str(folder / "bin") for folder in self.folders[:-1]]
        return {**given, "PATH": ":".join([*programs, given.get("PATH", ""), str(self.folders[-1] / "bin")])}
