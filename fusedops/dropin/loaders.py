"""Intercepts the two functions through which repositories compile an extension."""

from __future__ import annotations

import functools
import importlib
import os
import sys
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any, Callable

from fusedops.dropin import sources as known

_WRAPPED = "_fusedops_wrapper"
_refused: set[str] = set()


def make_plugin(extension: known.Extension) -> ModuleType:
    adapter = importlib.import_module(f"fusedops.dropin.{extension.adapter}")
    plugin = ModuleType(extension.name, f"fusedops, standing in for the compiled extension {extension.name}.")
    vars(plugin).update({name: getattr(adapter, name) for name in extension.functions})
    return plugin


def _serve(name: str, sources: Any, folder: Any = None) -> ModuleType | None:
    """Return our plugin, or None to let the normal build go ahead."""
    extension = known.find_extension(name)
    if extension is None:
        return None
    listed = [sources] if isinstance(sources, (str, os.PathLike)) else sources
    found = known.differences(extension, [Path(folder or "", source) for source in listed])
    if found is None:
        return None
    trusted = os.environ.get("FUSEDOPS_TRUST", "").replace(",", " ").split()
    if found and name not in trusted:
        if name not in _refused:  # NVIDIA's loader goes on to ask torch's, with copies of the same files.
            _refused.add(name)
            warnings.warn(
                f"fusedops leaves the extension {name!r} to be compiled, because {'; '.join(found)}. If the change "
                f"does not alter what it computes, set FUSEDOPS_TRUST={','.join([*trusted, name])} to use ours.",
                RuntimeWarning,
                stacklevel=3,
            )
        return None
    plugin = make_plugin(extension)
    if extension.adapter == "nvidia":  # That family discards what the loader returns, and imports the name.
        sys.modules[name] = plugin
    return plugin


def _wrap(module: ModuleType, name: str, answer: Callable[..., ModuleType | None]) -> None:
    original = vars(module).get(name)
    if original is None or hasattr(original, _WRAPPED):
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return answer(*args, **kwargs) or original(*args, **kwargs)

    setattr(wrapper, _WRAPPED, True)
    setattr(module, name, wrapper)


def patch_torch_loader(module: ModuleType) -> None:
    """For torch.utils.cpp_extension."""

    def answer(name: str = "", sources: Any = (), *_: Any, **options: Any) -> ModuleType | None:
        return _serve(name, sources) if options.get("is_python_module", True) else None

    _wrap(module, "load", answer)


def patch_nvidia_loader(module: ModuleType) -> None:
    """For NVIDIA's custom_ops, which looks for a compiler and writes to torch's cache before it asks torch."""
    cache = vars(module).get("_cached_plugins")
    if not isinstance(cache, dict):
        return

    def answer(
        module_name: str = "", sources: Any = (), headers: Any = None, source_dir: Any = None, *_: Any, **__: Any
    ) -> ModuleType | None:
        plugin = cache.get(module_name) or _serve(module_name, sources, source_dir)
        if plugin is not None:
            cache[module_name] = plugin
        return plugin

    _wrap(module, "get_plugin", answer)
