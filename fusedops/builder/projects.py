"""Builds a project that has a setup.py or a pyproject.toml, from a folder or from anything that pip takes."""

from __future__ import annotations

from pathlib import Path

from fusedops.builder import packing, requirements
from fusedops.builder.workshop import Workshop
from fusedops.toolchain.errors import BuildError


def _run_pip(workshop: Workshop, requirement: str, folder: Path, variables: dict[str, str]) -> Path:
    options = [
        "--no-deps",
        "--no-build-isolation",
        "--no-binary",
        ":all:",
        "--no-cache-dir",
        "--disable-pip-version-check",
    ]
    command = [workshop.target.python, "-m", "pip", "wheel", "-v", *options, "--wheel-dir", str(folder)]
    while True:
        try:
            workshop.run(*command, "--", requirement, env={**workshop.build_variables(), **variables})
            break
        except BuildError as failure:
            if not requirements.bring(workshop, failure):
                raise
    # A setup.py may treat its CUDA code as optional, and go on after an error.
    if workshop.cuda_files("failed") - workshop.cuda_files("compiled"):
        raise workshop.failure()
    return next(folder.iterdir())


def _left_out_cuda(workshop: Workshop) -> bool:
    return bool(workshop.happened("expects CUDA")) and not workshop.cuda_files("compiled")


def compile_wheel(workshop: Workshop, requirement: str) -> Path:
    """What the project's own build makes. pip runs it in the target's environment, with the target's torch."""
    wheel = _run_pip(workshop, requirement, workshop.folder / "own", {})
    # These are guessed from their names, so they are set only once the build has done without its extension.
    switches = dict(switch.split("=") for switch in reversed(workshop.happened("switch")))
    if not switches or (workshop.happened("compiled") and not _left_out_cuda(workshop)):
        return wheel
    for name, value in switches.items():
        workshop.tell("cure", f"set {name}={value}")
    # setuptools would take a module that it has just built without CUDA for up to date.
    settings = workshop.folder / "force.cfg"
    settings.write_text("[build_ext]\nforce = 1\n", encoding="ascii")
    return _run_pip(workshop, requirement, workshop.folder / "again", {**switches, "DIST_EXTRA_CONFIG": str(settings)})


def finish(workshop: Workshop, root: Path, command: str, destination: Path) -> None:
    """`root` is the unpacked wheel, and `command` builds it again."""
    if _left_out_cuda(workshop):
        raise BuildError(
            f"{workshop.name} has CUDA sources, and its build compiled none of them. The full log is {workshop.log}",
            "set the variable that its README names for building with CUDA. Your variables are passed on.",
        )
    modules = packing.modules_in(root)
    packing.check_machine_code(workshop, modules)
    if not modules:
        raise BuildError(
            f"{workshop.name} compiled no extension. The full log is {workshop.log}",
            "set the variable that its README names for building it. Your variables are passed on.",
        )
    packing.guard(workshop, root, command)
    packing.pack(workshop, root, destination)
