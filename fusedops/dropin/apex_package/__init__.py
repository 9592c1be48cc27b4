"""The Python half of apex, for a program that has no apex. apex_finder.py maps apex's module names to these files."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

from fusedops.dropin import apex_finder


def fill_module(module: ModuleType) -> None:
    name = module.__name__

    def submodule(child: str) -> Any:
        """Importing the real apex imports its submodules too. Ours come when they are first used."""
        if f"{name}.{child}" not in apex_finder.MODULES:
            raise AttributeError(f"module {name!r}, for which fusedops stands in, has no attribute {child!r}")
        return importlib.import_module(f"{name}.{child}")

    vars(module).update(__doc__=f"fusedops, standing in for {name}.", __getattr__=submodule)
    if apex_finder.MODULES[name]:
        ours = importlib.import_module(f"{__name__}.{apex_finder.MODULES[name]}")
        # `_amp_state` and `LARC` are also submodules, which would take the name if they were imported later.
        for export in ours.__all__:
            if f"{name}.{export}" in apex_finder.MODULES:
                submodule(export)
        vars(module).update({export: getattr(ours, export) for export in ours.__all__}, __all__=ours.__all__)


def keep_fairseq_adam(module: Any) -> None:
    """For fairseq.optim.fused_adam. With an apex, fairseq would change to an Adam of its own that computes another
    update, and that refuses bfloat16 parameters and --fp16-adam-stats."""
    choose = module.get_fused_adam_class

    def get_fused_adam_class() -> Any:
        chosen = choose()
        return None if apex_finder.is_serving() and chosen is getattr(module, "FusedAdamV2", None) else chosen

    module.get_fused_adam_class = get_fused_adam_class
