"""apex's compiled modules, a file each, and DeepSpeed's copy of one function. Each exports its `__all__`."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any, Callable

from fusedops.dropin import repairs
from fusedops.dropin.loaders import FillingLoader


def find_module(name: str) -> ModuleSpec | None:
    def fill(module: ModuleType) -> None:
        ours = importlib.import_module(f"{__name__}.{name.lower()}")
        module.__doc__ = f"fusedops, standing in for apex's compiled module {name}."
        vars(module).update({function: getattr(ours, function) for function in ours.__all__})

    # They are top-level modules: another package's `amp_C` is not apex's.
    return None if "." in name else ModuleSpec(name, FillingLoader(fill))  # type: ignore[arg-type]


def answer_deepspeed(module: Any) -> None:
    """For deepspeed.ops.adam.fused_adam. Its builder looks in this table before it tries to compile."""
    loaded = getattr(getattr(module, "FusedAdamBuilder", None), "_loaded_ops", None)
    prebuilt = getattr(sys.modules.get("deepspeed.git_version_info"), "installed_ops", {}).get("fused_adam")
    if isinstance(loaded, dict) and not prebuilt:
        from fusedops.dropin.apex_modules.amp_c import multi_tensor_adam

        loaded.setdefault("fused_adam", SimpleNamespace(multi_tensor_adam=multi_tensor_adam))


def notice(package: ModuleType) -> Callable[[], object] | None:
    """Runs before a package called apex."""
    return repairs.run_first("torch-six", package) if package.__name__ == "apex" else None
