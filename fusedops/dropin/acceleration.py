"""Finds the classes of known networks as they are defined, and hands them to fusedops.networks."""

from __future__ import annotations

import os
import sys

from fusedops import _settings
from fusedops.dropin import imports
from fusedops.networks import families

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pathlib import Path
    from types import ModuleType
    from typing import Any, TypeVar

    from torch import nn

    Network = TypeVar("Network", bound=nn.Module)

_watching = False


def has_changed_kernels(folder: Path) -> bool:
    """Whether this folder has sources of an extension that we serve, but would not serve from there."""
    from fusedops.dropin import sources

    verdicts = [
        not sources.differences(extension, files) or extension.name in _settings.TRUST.words()
        for extension in sources.EXTENSIONS
        for files in [[folder / name for name in extension.sources]]
        if not extension.package and all(map(os.path.isfile, files))
    ]
    return not all(verdicts)


def _consider(kind: type) -> None:
    """Our own layers have the signs too, and need nothing."""
    is_our_layer = kind.__module__.startswith("fusedops.") and not kind.__module__.startswith(families.__name__)
    names = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    if families.suggested_by(kind.__name__, names) and not is_our_layer:
        from fusedops.networks import patching, state

        state.scope.is_everything, state.scope.has_changed_kernels = True, has_changed_kernels
        patching.adopt(kind)


def watch_classes(torch: ModuleType) -> None:
    """For torch. A pickle's network is defined by `exec`, which no import hook would see."""
    global _watching
    if _watching or not _settings.ACCELERATE.is_on() or torch.__name__ != "torch":
        return
    _watching, base = True, torch.nn.Module
    earlier = vars(base).get("__init_subclass__")

    def on_subclass(kind: Any, **options: Any) -> None:
        (super(base, kind).__init_subclass__ if earlier is None else earlier.__get__(None, kind))(**options)
        imports.attempt("accelerating networks", _consider, kind)

    base.__init_subclass__ = classmethod(on_subclass)  # type: ignore[arg-type]
    defined = [base]
    for kind in defined:
        defined += type.__subclasses__(kind)
        imports.attempt("accelerating networks", _consider, kind)


def _check_is_module(network: object, caller: str) -> None:
    import torch

    if not isinstance(network, torch.nn.Module):
        raise TypeError(f"{caller} needs a torch.nn.Module, got {type(network).__name__}. Pass the generator itself.")


def explain(network: nn.Module) -> None:
    """Print which parts of the network are fused, replayed or run as written, and why, as of their latest calls."""
    from fusedops.networks import explaining

    _check_is_module(network, "explain")
    print(explaining.explanation(network))


def accelerate(network: Network) -> Network:
    """Run the known methods of this network in fused form. Returns the network.

    It needs no drop-in. The network's own state is not touched, so a copy of it has to be accelerated too.
    """
    _check_is_module(network, "accelerate")
    _settings.check_switches()
    if _settings.ACCELERATE.is_on():
        from fusedops.networks import patching, state

        state.scope.has_changed_kernels = has_changed_kernels
        patching.include(network)
    return network
