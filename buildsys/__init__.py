"""What setup.py needs in order to build. Part of the sdist, never of a wheel."""

from __future__ import annotations

import importlib
import os
import re
import runpy
from pathlib import Path

import fusedops

ROOT = Path(__file__).resolve().parents[1]

# `fusedops enable` imports an installed fusedops before any script starts. The build must use this tree's toolchain.
fusedops.__path__.insert(0, str(ROOT / "fusedops"))
importlib.import_module("fusedops.toolchain")
del fusedops.__path__[0]

from fusedops._settings import PURE, SettingError  # noqa: E402
from fusedops.toolchain.errors import BuildError  # noqa: E402

DEVELOPMENT_SWITCH = "FUSEDOPS_DEVELOPMENT"
OBJECTS = "FUSEDOPS_OBJECTS"  # Names a folder in which ccache keeps the compiled files.


def is_pure() -> bool:
    try:
        return PURE.is_on()
    except SettingError as error:
        raise BuildError(str(error), "set it to 1 for the pure-Python wheel, or unset it.") from None


def version() -> str:
    """A development build gets a local version, which PyPI, the audit and the release all refuse."""
    release = str(runpy.run_path(str(ROOT / "fusedops" / "__init__.py"))["__version__"])
    label = re.findall(r"[a-z\d]+", os.environ.get(DEVELOPMENT_SWITCH, "").lower().replace(".", ""))
    return f"{release}+dev.{'.'.join(label)}" if label else release


def long_description() -> str:
    """The README. PyPI cannot follow a relative link, so a build in a workflow points those at the release's tag."""
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    if "GITHUB_REPOSITORY" not in os.environ:
        return readme
    files = f"{os.environ['GITHUB_SERVER_URL']}/{os.environ['GITHUB_REPOSITORY']}/blob/v{version()}"
    return re.sub(r"\]\((?!https?:|#)", lambda _: f"]({files}/", readme)
