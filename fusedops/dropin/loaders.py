"""Intercepts the ways in which repositories get an extension: torch's loader, NVIDIA's, and a plain import."""

from __future__ import annotations

import functools
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, Callable

from fusedops.dropin import imports
from fusedops.dropin.recognition import accepts, fill_plugin
from fusedops.dropin.sources import find_extension

_WRAPPED = "_fusedops_wrapper"


def _serve(name: str, sources: Any, folder: Any = None) -> ModuleType | None:
    """Return our plugin, or None to let the normal build go ahead."""
    extension = find_extension(name)
    listed = [sources] if isinstance(sources, (str, os.PathLike)) else sources
    if extension is None or not accepts(extension, [Path(folder or "", source) for source in listed]):
        return None
    plugin = fill_plugin(ModuleType(name), extension)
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
    """For NVIDIA's custom_ops, which looks for cl.exe and writes to torch's cache before it asks torch."""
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

    for name in ("get_plugin", "get_plugin_v3"):  # StyleGAN-Human has both.
        _wrap(module, name, answer)


class FillingLoader:
    """Makes an empty module, and has `fill` put the functions in."""

    def __init__(self, fill: Callable[[ModuleType], object]) -> None:
        self.exec_module = fill

    def create_module(self, spec: ModuleSpec) -> None:
        return None


def find_prebuilt(name: str) -> ModuleSpec | None:
    """For extensions that their package expects setup.py to have built. They exist only for that package."""
    extension = find_extension(name.rpartition(".")[2])
    assert extension is not None
    for package in imports.imported(extension.package):
        for folder in getattr(package, "__path__", ()):
            if accepts(extension, [Path(folder, "src", source) for source in extension.sources]):
                return ModuleSpec(name, FillingLoader(functools.partial(fill_plugin, extension=extension)))  # type: ignore[arg-type]
    return None
