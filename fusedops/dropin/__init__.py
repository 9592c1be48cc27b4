"""Answers a repository's requests to compile a known extension with our prebuilt one.

This runs at the start of every activated process, so it imports nothing of weight until a hook fires.
"""

from __future__ import annotations

import os

from fusedops.dropin import imports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType

STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def _patch_torch_loader(module: ModuleType) -> None:
    from fusedops.dropin import loaders

    loaders.patch_torch_loader(module)


def _patch_nvidia_loader(module: ModuleType) -> None:
    from fusedops.dropin import loaders

    loaders.patch_nvidia_loader(module)


def install_hooks() -> None:
    """Activate this process only. Safe to repeat."""
    imports.watch({"torch.utils.cpp_extension": _patch_torch_loader, "custom_ops": _patch_nvidia_loader})


def pass_to_children() -> None:
    """Make every Python started from this environment run `install_hooks`, through startup/sitecustomize.py."""
    if os.pathsep in STARTUP_FOLDER:
        raise RuntimeError(
            f"fusedops is installed under {STARTUP_FOLDER!r}, and PYTHONPATH cannot hold a path with {os.pathsep!r}. "
            "Install it in a folder without that character."
        )
    existing = os.environ.get("PYTHONPATH", "")
    if STARTUP_FOLDER not in existing.split(os.pathsep):
        os.environ["PYTHONPATH"] = STARTUP_FOLDER + os.pathsep + existing if existing else STARTUP_FOLDER


def activate() -> None:
    """Serve known extensions in this process and in those it starts. Call it before importing the repository's ops."""
    pass_to_children()
    install_hooks()
