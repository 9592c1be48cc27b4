"""apex's compiled modules, a file each, and DeepSpeed's copy of one function. Each exports its `__all__`."""

from __future__ import annotations

import importlib
import os
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

from fusedops._log import warn
from fusedops.dropin import apex_finder, repairs

_MARK = "fusedops, standing in"


def fill_module(module: ModuleType) -> None:
    ours = importlib.import_module(f"{__name__}.{module.__name__.lower()}")
    module.__doc__ = f"{_MARK} for apex's compiled module {module.__name__}."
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
    """Runs before a package called apex. Old revisions of NVIDIA's need the repairs."""
    for folder in vars(package).get("__path__", ()):
        if os.path.isdir(os.path.join(folder, "multi_tensor_apply")):
            repairs.start()
        elif os.path.isfile(os.path.join(folder, "lib", "libapex.py")):
            warn(
                f"The apex in {folder} is the project of that name on PyPI, a toolkit for web sites, and not NVIDIA's. "
                "Run `pip uninstall apex`, and fusedops will stand in for NVIDIA's."
            )


def mend_norms(module: ModuleType) -> None:
    """For a real apex.normalization.fused_layer_norm that runs on our kernels. Its autograd functions do not keep
    what a second derivative needs, so ours take their place."""
    if apex_finder.is_ours(module.__spec__):
        return
    if str(importlib.import_module("fused_layer_norm_cuda").__doc__).startswith(_MARK):
        from fusedops.dropin.apex_package import normalization

        functions = [name for name in normalization.__all__ if name.endswith("Function") and name in vars(module)]
        vars(module).update({name: getattr(normalization, name) for name in functions})
        vars(module)["supports_custom_op"] = lambda: False  # Later revisions would otherwise pass them by.
