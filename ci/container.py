"""The container route: what cibuildwheel is told for one line. The settings that lines share are in pyproject.toml.

The container gets the same pinned compilers as a local build. Its own gcc would tie the wheel to the image's glibc.
"""

from __future__ import annotations

import shlex
import shutil
import subprocess
import sys
from pathlib import Path, PurePosixPath

from ci import matrix
from fusedops.toolchain import compilers
from fusedops.toolchain.errors import BuildError
from fusedops.toolchain.lines import LINES
from fusedops.toolchain.targets import Target

PREFIX = PurePosixPath("/opt/fusedops-toolchain")
_PYTHON = "cp" + matrix.DATA["environments"]["current"]["python"].replace(".", "")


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


def arguments(target: Target) -> list[str]:
    return ["--only", f"{_PYTHON}-manylinux_{target.processor}"]


def variables(target: Target, engine: str) -> dict[str, str]:
    setup = [f"/opt/python/{_PYTHON}-{_PYTHON}/bin/python", "-m", "ci.container", target.line.name, target.platform]
    inside = compilers.variables(target, PREFIX)
    image = target.line.image or matrix.DATA["platforms"][target.platform]["image"]
    return {
        "CIBW_CONTAINER_ENGINE": engine,
        f"CIBW_MANYLINUX_{target.processor.upper()}_IMAGE": image,
        "CIBW_BEFORE_ALL_LINUX": shlex.join([*setup, str(PREFIX)]),
        "CIBW_ENVIRONMENT_LINUX": " ".join(f"{name}={shlex.quote(value)}" for name, value in inside.items()),
        "CIBW_REPAIR_WHEEL_COMMAND_LINUX": (
            f"auditwheel repair --plat {target.platform_tag} --only-plat --wheel-dir {{dest_dir}} {{wheel}}"
        ),
    }


if __name__ == "__main__":  # Inside the container, before the build.
    line, platform, prefix = sys.argv[1:]
    compilers.install(Path(prefix), compilers.specs(Target(LINES[line], platform)))
