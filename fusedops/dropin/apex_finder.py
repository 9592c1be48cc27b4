"""Decides when `import apex` gets the package in apex_package/, and gives probes the same answer as an import.

Every activated process imports this file, and Python asks a finder under its import lock, so it imports nothing.
"""

from __future__ import annotations

import os
import sys

from fusedops._settings import NO_REPAIRS, switched_off
from fusedops.dropin import imports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# Under apex's name for each module: the file of apex_package/ whose `__all__` it has, and its own submodules.
_TREE = {
    "amp": ("amp", "_amp_state amp frontend handle"),
    "amp.scaler": ("scaling", ""),
    "contrib": ("", ""),
    "contrib.clip_grad": ("multi_tensor", "clip_grad"),
    "contrib.group_norm": ("group_norm", "group_norm"),
    "contrib.layer_norm": ("normalization", "layer_norm"),
    "fp16_utils": ("fp16_utils", "fp16_optimizer fp16util loss_scaler"),
    "multi_tensor_apply": ("multi_tensor", "multi_tensor_apply"),
    "normalization": ("normalization", "fused_layer_norm"),
    "optimizers": (
        "optimizers",
        "fused_adagrad fused_adam fused_lamb fused_mixed_precision_lamb fused_novograd fused_sgd",
    ),
    "parallel": ("parallel", "LARC distributed optimized_sync_batchnorm sync_batchnorm"),
}
MODULES = {"apex": ""}
for _name, (_file, _children) in _TREE.items():
    MODULES.update(dict.fromkeys([f"apex.{_name}", *(f"apex.{_name}.{child}" for child in _children.split())], _file))

_METADATA = "Metadata-Version: 2.1\nName: apex\nVersion: 0.1\nSummary: fusedops, standing in for NVIDIA's apex\n"


def is_on() -> bool:
    return not {"apex", "all"} & set(switched_off(NO_REPAIRS))


def is_ours(spec: ModuleSpec | None) -> bool:
    return spec is not None and spec.loader_state is MODULES


def is_serving() -> bool:
    return is_ours(getattr(sys.modules.get("apex"), "__spec__", None))


def _fill(module: ModuleType) -> None:
    import importlib  # A loader runs outside the import lock.

    name = module.__name__

    def submodule(child: str) -> Any:
        """Importing the real apex imports its submodules too. Ours come when they are first used."""
        if f"{name}.{child}" not in MODULES:
            raise AttributeError(f"module {name!r}, for which fusedops stands in, has no attribute {child!r}")
        return importlib.import_module(f"{name}.{child}")

    vars(module).update(__doc__=f"fusedops, standing in for {name}.", __getattr__=submodule)
    if MODULES[name]:
        ours = importlib.import_module(f"fusedops.dropin.apex_package.{MODULES[name]}")
        # `_amp_state` and `LARC` are also submodules, which would take the name if they were imported later.
        for export in ours.__all__:
            if f"{name}.{export}" in MODULES:
                submodule(export)
        vars(module).update({export: getattr(ours, export) for export in ours.__all__}, __all__=ours.__all__)


def keep_fairseq_adam(module: Any) -> None:
    """For fairseq.optim.fused_adam. With an apex, fairseq would change to an Adam of its own that computes another
    update, and that refuses bfloat16 parameters and --fp16-adam-stats."""
    choose = module.get_fused_adam_class

    def get_fused_adam_class() -> Any:
        chosen = choose()
        return None if is_serving() and chosen is getattr(module, "FusedAdamV2", None) else chosen

    module.get_fused_adam_class = get_fused_adam_class


def _spec(name: str) -> ModuleSpec:
    spec = imports.stand_in(name, _fill)
    # Each is a package, so that `from apex.amp import absent` also comes to `_Finder` for its message.
    spec.loader_state, spec.submodule_search_locations = MODULES, []
    return spec


def _supply(name: str) -> ModuleSpec | None:
    return _spec(name) if name == "apex" and is_on() else None


def _pass_over_clone(spec: ModuleSpec) -> ModuleSpec:
    """A clone of apex beside the program, or its empty submodule, would import as a package with nothing in it."""
    if spec.name != "apex" or spec.loader is not None:
        return spec
    folders = list(spec.submodule_search_locations or ())
    are_clones = all(os.path.isdir(os.path.join(f, "apex", "multi_tensor_apply")) or not os.listdir(f) for f in folders)
    return (are_clones and _supply("apex")) or spec


def _is_probed() -> bool:
    """Whether the caller is importlib.util.find_spec, which expects None for a missing module."""
    frame: Any = sys._getframe(1)
    while frame and frame.f_globals.get("__name__") in (__name__, imports.__name__, "importlib._bootstrap"):
        frame = frame.f_back
    return bool(frame) and frame.f_globals.get("__name__") == "importlib.util"


def _distributions(context: Any) -> list[Any]:
    # pip names the folders that it searches. It must not find an apex there that it could not uninstall.
    if getattr(context, "path", None) is not sys.path or (context.name or "apex").lower() != "apex":
        return []
    import importlib.util
    import pathlib

    if not (is_serving() if "apex" in sys.modules else is_ours(importlib.util.find_spec("apex"))):
        return []
    library: Any = sys.modules[type(context).__module__]  # importlib.metadata, or its backport.
    distribution = library.PathDistribution(pathlib.Path(__file__).with_name("apex_package"))
    distribution.read_text = {"METADATA": _METADATA, "top_level.txt": "apex\n"}.get
    return [distribution]


def _fills_a_gap(name: str) -> bool:
    """Today's real apex has dropped these three parts. No other finder has found this one."""
    parent = name.rpartition(".")[0]
    if not (is_on() and name in MODULES and name.split(".")[1] in ("amp", "fp16_utils", "parallel")):
        return False
    if parent != "apex":
        return is_ours(getattr(sys.modules.get(parent), "__spec__", None))
    folders = getattr(sys.modules.get("apex"), "__path__", ())
    return any(os.path.isdir(os.path.join(folder, "multi_tensor_apply")) for folder in folders)


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("apex."):
            return None
        if not is_serving():
            return _spec(name) if _fills_a_gap(name) else None
        if name in MODULES:
            return _spec(name)
        if _is_probed():
            return None
        # With a `name`, `from apex import absent` would replace this message by Python's own.
        raise ModuleNotFoundError(
            f"No module named {name!r}. This apex is fusedops' stand-in, which has {', '.join(_TREE)}. For the rest, "
            "install NVIDIA's apex: `fusedops build PATH/TO/apex --install` needs no CUDA toolkit."
        )

    def find_distributions(self, context: Any = None, *_: object, **__: object) -> list[Any]:
        return imports.attempt("apex's package metadata", _distributions, context) or []


_finder = _Finder()


def install() -> None:
    imports.supply("apex", _supply)
    imports.review("apex", _pass_over_clone)
    if _finder not in sys.meta_path:
        sys.meta_path.append(_finder)
