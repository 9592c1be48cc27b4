"""apex's compiled modules, a file each, and DeepSpeed's copy of one function. Each exports its `__all__`."""

from __future__ import annotations

import importlib
import os
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from fusedops.dropin import repairs


def fill_module(module: ModuleType) -> None:
    ours = importlib.import_module(f"{__name__}.{module.__name__.lower()}")
    module.__doc__ = f"fusedops, standing in for apex's compiled module {module.__name__}."
    vars(module).update({function: getattr(ours, function) for function in ours.__all__})


def answer_deepspeed(module: Any) -> None:
    """For deepspeed.ops.adam.fused_adam. Its builder looks in this table before it tries to compile."""
    loaded = getattr(getattr(module, "FusedAdamBuilder", None), "_loaded_ops", None)
    prebuilt = getattr(sys.modules.get("deepspeed.git_version_info"), "installed_ops", {}).get("fused_adam")
    # On ROCm, DeepSpeed builds a kernel where we have only plain PyTorch.
    if isinstance(loaded, dict) and not prebuilt and not module.torch.version.hip:
        from fusedops.dropin.apex_modules.amp_c import multi_tensor_adam

        loaded.setdefault("fused_adam", SimpleNamespace(multi_tensor_adam=multi_tensor_adam))


def notice(package: ModuleType) -> None:
    """Runs before a package called apex. NVIDIA's has this folder, and its old revisions need the repairs."""
    if any(os.path.isdir(os.path.join(folder, "multi_tensor_apply")) for folder in vars(package).get("__path__", ())):
        repairs.start()
