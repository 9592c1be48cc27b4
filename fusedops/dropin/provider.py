"""Offers our own kernels for the extensions of sources.py. Importing this module registers it as the first provider."""

from __future__ import annotations

import functools
import importlib
import sys
from types import ModuleType

from fusedops import prebuilt
from fusedops._settings import TRUST
from fusedops.dropin import imports, repairs
from fusedops.dropin.sources import Extension, differences, find_extension
from fusedops.prebuilt.installed import ADVICE


def _load(extension: Extension) -> ModuleType:
    imports.attempt("its repairs", repairs.start, True)
    adapter = importlib.import_module(f"fusedops.dropin.{extension.adapter}")
    plugin = ModuleType(extension.name, f"fusedops, standing in for the compiled extension {extension.name}.")
    vars(plugin).update({name: getattr(adapter, ours) for name, ours in extension.functions.items()})
    # NVIDIA's loader discards what torch's returns, and imports the extension by its name.
    if extension.adapter == "nvidia" and not extension.package:
        sys.modules[extension.name] = plugin
    return plugin


def answer(request: prebuilt.Request) -> prebuilt.Offer | prebuilt.Refusal | None:
    extension = find_extension(request.name)
    found = None if extension is None else differences(extension, request.sources)
    if extension is None or found is None or not (request.options or {}).get("is_python_module", True):
        return None
    if not found or extension.name in TRUST.words():
        return prebuilt.Offer(functools.partial(_load, extension), found)
    names = ",".join([*TRUST.words(), extension.name])
    return prebuilt.Refusal(
        found, f"{ADVICE} If the change does not alter what it computes, set FUSEDOPS_TRUST={names} to use ours."
    )


prebuilt.register(answer, first=True)
