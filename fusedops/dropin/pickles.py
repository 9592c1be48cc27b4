"""Names the cure in the errors that NVIDIA's pickles give outside their checkout, or without TensorFlow 1.

Python asks a finder under its import lock, so this imports nothing.
"""

from __future__ import annotations

import sys

from fusedops.dropin import imports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

_CURE = (
    "fusedops: a StyleGAN pickle needs neither its checkout nor TensorFlow. `fusedops.load(path)` returns its "
    "generator, and `fusedops convert FILE.pkl` writes rosinality's .pt."
)
_NAMES = ("torch_utils", "dnnlib", "dnnlib.tflib")


def _is_for_a_pickle(name: str) -> bool:
    """An unpickler has no frame. Its caller names `load`, and unlike an import statement does not name the module."""
    frame: Any = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(("fusedops.", "importlib._", "_frozen_")):
        frame = frame.f_back
    used = frame.f_code.co_names
    is_unpickling = {"load", "loads"} & set(used) or frame.f_code.co_name == "find_class"
    is_import = any(each.partition(".")[0] == name.partition(".")[0] for each in used)
    return bool(is_unpickling and not is_import) or frame.f_code.co_filename.endswith("convert_weight.py")


def _refuse(name: str) -> None:
    if name in _NAMES and _is_for_a_pickle(name):
        # With a `name`, `from dnnlib import tflib` would replace this message by Python's own.
        raise ModuleNotFoundError(f"No module named {name!r}\n{_CURE}", name=None if "." in name else name)


def _explain_failure(spec: ModuleSpec) -> ModuleSpec:
    """Without TensorFlow 1, or a package that only its dnnlib needs."""
    return imports.explained(spec, _CURE) if spec.name.endswith("tflib") or _is_for_a_pickle(spec.name) else spec


def install() -> None:
    for name in _NAMES:
        imports.supply(name, _refuse)
    for name in ("dnnlib", "dnnlib.tflib"):
        imports.review(name, _explain_failure)
