"""Intercepts the ways in which repositories get an extension: torch's loader, NVIDIA's, and a plain import."""

from __future__ import annotations

import inspect
import json
import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, Callable, Mapping

from fusedops import prebuilt
from fusedops._log import warn
from fusedops._wrapping import around
from fusedops.dropin import content, imports, provider  # noqa: F401 - `provider` registers itself.
from fusedops.dropin.sources import find_extension
from fusedops.prebuilt import installed, keys


def _build_now(request: prebuilt.Request) -> None:
    """In a process of its own, whose output goes to standard error. It builds once, however many ranks ask."""
    described = json.dumps([request.name, list(map(os.path.abspath, request.sources)), request.options])
    command = [sys.executable, "-m", "fusedops.builder.on_demand"]
    if subprocess.run(command, input=described.encode(), stdout=2, check=False).returncode:
        raise RuntimeError(f"fusedops could not build the extension {request.name!r}; see above.")


def _serve(name: str, sources: Any, folder: Any = None, arguments: Mapping[str, Any] | None = None) -> Any:
    """Return what the loader would, or None to let the normal build go ahead. A refusal is explained once.

    `arguments` are those of torch's loader. An extension that is imported, and not loaded, has none.
    """
    if "FUSEDOPS_BUILDING" in os.environ:
        return None
    listed = [sources] if isinstance(sources, (str, os.PathLike)) else sources
    options = keys.options_among(arguments or {})
    request = prebuilt.Request(name, [Path(folder or "", source) for source in listed], options)
    prebuilt.register(installed.answer)
    answer = prebuilt.ask(request)
    if not isinstance(answer, prebuilt.Offer) and arguments is not None and os.environ.get(installed.ON_DEMAND):
        _build_now(request)
        answer = prebuilt.ask(request)
    if isinstance(answer, prebuilt.Offer):
        return answer.load()
    if answer is not None:  # NVIDIA's loader goes on to ask torch's, with copies of the files.
        message = f"fusedops leaves the extension {name!r} to be compiled, because {'; '.join(answer.reasons)}."
        warn(f"{message} {answer.advice}", subject=f"the extension {name}")
    return None


class _Unbuilt(ModuleType):
    """Stands for an extension that failed to build, so that only its use is an error."""

    def __getattr__(self, name: str) -> Any:
        raise (AttributeError if name.startswith("__") else RuntimeError)(self.__doc__)


def _after_failed_build(error: Exception, name: str = "", sources: Any = (), *_: Any, **__: Any) -> ModuleType | None:
    """Add what to do to the error. Return a module if the program can go on without the extension."""
    advice = (
        f"fusedops does not serve the extension {name!r}, and compiling it failed. It needs ninja, a C++ compiler "
        f"and the CUDA toolkit of torch's version (set CUDA_HOME), or none of those. {installed.ADVICE}"
    )
    # With BASICSR_JIT=True, importing any of BasicSR builds its deformable convolution, which few networks use.
    if name == "deform_conv" and any(Path(source).parts[-4:-1] == ("ops", "dcn", "src") for source in sources):
        advice += " Or unset BASICSR_JIT: BasicSR's networks then use torchvision's deformable convolution."
        warn(f"{advice} Networks without that layer are not affected.")
        return _Unbuilt(name, f"{advice} The build said: {error}")
    imports.add_sentence(error, advice)
    return None


def _load(second: str, loader: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """In place of torch's `load` or `load_inline`. `second` names its second argument."""
    # Someone else's wrapper may hide the signature. Wrong arguments are left for the loader to report.
    later = list(inspect.signature(loader).parameters)[2:]
    given = {**dict(zip(["name", second, *later], args)), **kwargs}
    plugin = _serve(given.get("name", ""), given.get("sources", ()), arguments=given)
    try:
        return plugin or loader(*args, **kwargs)
    except Exception as error:
        plugin = _after_failed_build(error, *args, **kwargs)
        if plugin is None:
            raise
        return plugin


def _jit_compile(module: ModuleType, loader: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Some libraries call it themselves, and find out from a TypeError which arguments it has."""
    try:
        given = inspect.signature(loader).bind(*args, **kwargs).arguments
    except TypeError:
        return loader(*args, **kwargs)
    is_torchs_own_call = sys._getframe(2).f_globals is vars(module)
    plugin = None if is_torchs_own_call else _serve(given["name"], given["sources"], arguments=given)
    return plugin or loader(*args, **kwargs)


def patch_torch_loader(module: ModuleType) -> None:
    """For torch.utils.cpp_extension."""
    if "_jit_compile" in vars(module):
        around(module, "_jit_compile", _jit_compile, module)
    for name, second in (("load", "sources"), ("load_inline", "cpp_sources")):
        if name in vars(module):
            around(module, name, _load, second)
    if vars(module).get("CUDA_HOME", "") is None:
        vars(module)["CUDA_HOME"] = installed.stand_in_toolkit()


def _get_plugin(module: ModuleType, loader: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = {**dict(zip(["module_name", "sources", "headers", "source_dir"], args)), **kwargs}
    name, cache = given.get("module_name", ""), module._cached_plugins
    plugin = cache.get(name) or _serve(name, given.get("sources", ()), given.get("source_dir"), kwargs)
    if plugin is None:
        return loader(*args, **kwargs)
    cache[name] = plugin
    return plugin


def patch_nvidia_loader(module: ModuleType) -> None:
    """For NVIDIA's custom_ops, which looks for cl.exe and writes to torch's cache before it asks torch."""
    for name in ("get_plugin", "get_plugin_v3"):  # StyleGAN-Human has both.
        if name in vars(module) and isinstance(vars(module).get("_cached_plugins"), dict):
            around(module, name, _get_plugin, module)


def fill_prebuilt(module: ModuleType) -> None:
    """For extensions that their package expects setup.py to have built. They exist only for that package."""
    extension = find_extension(module.__name__.rpartition(".")[2])
    assert extension is not None
    folders = [folder for package in imports.imported(extension.package) for folder in getattr(package, "__path__", ())]
    for folder in folders:
        plugin = _serve(extension.name, list(extension.sources), Path(folder, "src"))
        if plugin is not None:
            vars(module).update({k: v for k, v in vars(plugin).items() if k == "__doc__" or not k.startswith("__")})
            return
    raise imports.not_found(module.__name__)


def serve_late(wrapper: ModuleType) -> None:
    """For an extension's Python wrapper that was imported before activation, and may have given up on its build."""
    names, file = vars(wrapper), vars(wrapper).get("__file__")
    if not file or not content.has_known_sources(Path(file).parent):
        return
    if "_plugin" in names:  # NVIDIA's wrappers load on first use. ADA's remember a failure in `_inited`.
        if names["_plugin"] is None and "_inited" in names:
            names["_inited"] = False
    elif not any(_is_plugin(value) for value in names.values()):
        # The others load while they are imported. Run the file again, and keep the plugin and the flags that it sets.
        # Its functions and classes stay, because the program holds them already.
        again = {name: value for name, value in names.items() if name.startswith("__")}
        exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), again)
        names.update({name: value for name, value in again.items() if _is_plugin(value) or isinstance(value, bool)})


def _is_plugin(value: object) -> bool:
    """Ours or a real build. A Python file of the same name is a wrapper."""
    if not isinstance(value, ModuleType) or str(vars(value).get("__file__")).endswith(".py"):
        return False
    return find_extension(value.__name__.rpartition(".")[2]) is not None
