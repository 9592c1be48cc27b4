"""Decides whether a request gets our extension, and notices when a repository that we know is in use."""

from __future__ import annotations

import importlib
import os
import warnings
from pathlib import Path
from types import ModuleType
from typing import Sequence

from fusedops.dropin import repairs
from fusedops.dropin.sources import EXTENSIONS, Extension, differences

_refused: set[str] = set()


def trusted() -> list[str]:
    return os.environ.get("FUSEDOPS_TRUST", "").replace(",", " ").split()


def accepts(extension: Extension, sources: Sequence[Path]) -> bool:
    """Whether to stand in for these sources. Says once why not, if they look like a changed copy."""
    found = differences(extension, sources)
    if found is None:
        return False
    if not found or extension.name in trusted():
        repairs.start(sources[0].absolute().parent)
        return True
    if extension.name not in _refused:  # NVIDIA's loader goes on to ask torch's, with copies of the same files.
        _refused.add(extension.name)
        warnings.warn(
            f"fusedops leaves the extension {extension.name!r} to be compiled, because {'; '.join(found)}. If the "
            f"change does not alter what it computes, set FUSEDOPS_TRUST={','.join([*trusted(), extension.name])} "
            "to use ours.",
            RuntimeWarning,
            stacklevel=2,
        )
    return False


def fill_plugin(plugin: ModuleType, extension: Extension) -> ModuleType:
    adapter = importlib.import_module(f"fusedops.dropin.{extension.adapter}")
    plugin.__doc__ = f"fusedops, standing in for the compiled extension {extension.name}."
    vars(plugin).update({name: getattr(adapter, ours) for name, ours in extension.functions.items()})
    return plugin


def _holds_known_sources(folder: Path) -> bool:
    for extension in EXTENSIONS:
        sources = [folder / name for name in extension.sources]
        if sources[0].is_file() and (differences(extension, sources) == [] or extension.name in trusted()):
            return True
    return False


def notice(package: ModuleType) -> None:
    """Start the repairs if this package, about to run, belongs to a checkout with sources that we know."""
    for folder in getattr(package, "__path__", None) or [os.path.dirname(getattr(package, "__file__", None) or "")]:
        root = Path(folder).absolute().parent
        if folder and any(_holds_known_sources(root / home) for home in ("op", "torch_utils/ops")):
            repairs.start(root)
