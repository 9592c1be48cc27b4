"""Explains anyone's compiled module that does not fit this torch or this GPU. Linux only."""

from __future__ import annotations

import os
import re
import sys
from importlib.machinery import ExtensionFileLoader
from types import ModuleType
from typing import Any, Callable

from fusedops._log import warn
from fusedops._wrapping import around
from fusedops.dropin import imports

# A missing library of torch's or CUDA's is the same misfit, met sooner.
_MISFIT = re.compile(r"undefined symbol|lib(torch|c10|cudart)\w*\.so[.\d]*: cannot open")


def _explain(error: Exception, file: str) -> None:
    from fusedops.prebuilt import binaries, owners

    if _MISFIT.search(f"{error} {error.__cause__}") and binaries.read(file).needs_torch:
        imports.add_sentence(error, f"fusedops: {file} does not fit this torch. {owners.advice(file)}")


def _warn_of_missing_code(torch: Any, files: list[str]) -> None:
    from fusedops.prebuilt import binaries, owners

    own = os.path.dirname(os.path.realpath(torch.__file__)) + os.sep
    gpus = {"{}.{}".format(*torch.cuda.get_device_capability(index)) for index in range(torch.cuda.device_count())}
    for file in {file for file in files if not file.startswith(own)}:
        needs_torch, machine_code, ptx = binaries.read(file)
        if needs_torch and machine_code and gpus and not any(binaries.runs_on(gpu, machine_code, ptx) for gpu in gpus):
            warn(
                f"fusedops: {file} has code for the GPUs {' '.join(machine_code)}, and this one is "
                f"{' '.join(sorted(gpus))}, so its kernels cannot run. {owners.advice(file)}"
            )


def _look_at_loaded_modules(torch: Any) -> None:
    with open("/proc/self/maps", encoding="utf-8", errors="surrogateescape") as maps:
        _warn_of_missing_code(torch, re.findall(r"(?m) (/.*\.so)$", maps.read()))


def _load(load: Callable[..., Any], owner: object, *given: Any, **named: Any) -> Any:
    """In place of a method that takes a module's spec or a library's path."""
    what = next(iter((*given, *named.values())), "")
    file = str(getattr(what, "origin", what))
    try:
        result = load(owner, *given, **named)
    except (ImportError, OSError) as error:
        imports.attempt("its look at a module that does not load", _explain, error, file)
        raise
    torch = sys.modules.get("torch")
    if getattr(sys.modules.get("torch.cuda"), "_initialized", False):
        imports.attempt("its look at a module's GPU code", _warn_of_missing_code, torch, [os.path.realpath(file)])
    return result


def watch(torch: ModuleType) -> None:
    """Asking about the GPU would start CUDA, so that waits until the program has."""
    if torch.__name__ == "torch" and sys.platform == "linux":
        around(ExtensionFileLoader, "create_module", _load)
        around(type(torch.ops), "load_library", _load)
        torch.cuda._lazy_call(lambda: imports.attempt("its look at modules' GPU code", _look_at_loaded_modules, torch))
