"""Answers a repository's requests to compile a known extension with our prebuilt one, and starts the repairs.

This runs at the start of every activated process, so it imports nothing of weight until a hook fires.
"""

from __future__ import annotations

import os
import sys

from fusedops._settings import check_switches
from fusedops.dropin import apex_finder, imports, pickles

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


class _Deferred:
    """A function of a sibling module, which is imported when the function is first called."""

    def __init__(self, module: str, function: str) -> None:
        self._module, self._function = f"{__name__}.{module}", function

    def __call__(self, *arguments: Any) -> Any:
        return getattr(__import__(self._module, fromlist=["_"]), self._function)(*arguments)


_patch_torch_loader = _Deferred("loaders", "patch_torch_loader")
_patch_nvidia_loader = _Deferred("loaders", "patch_nvidia_loader")
_fill_prebuilt = _Deferred("loaders", "fill_prebuilt")
_serve_late = _Deferred("loaders", "serve_late")
_notice_module = _Deferred("recognition", "notice_module")
_notice_program = _Deferred("recognition", "notice_program")
_notice_checkpoints = _Deferred("recognition", "notice_checkpoints")
_fill_apex_module = _Deferred("apex_modules", "fill_module")
_notice_apex = _Deferred("apex_modules", "notice")
_answer_deepspeed = _Deferred("apex_modules", "answer_deepspeed")
_mend_apex_norms = _Deferred("apex_modules", "mend_norms")
_watch_classes = _Deferred("acceleration", "watch_classes")
_watch_modules = _Deferred("misfits", "watch")
_start_repairs = _Deferred("repairs", "start")

APEX_MODULES = (
    "amp_C",
    "apex_C",
    "fused_layer_norm_cuda",
    "fused_weight_gradient_mlp_cuda",
    "generic_scaled_masked_softmax_cuda",
    "scaled_masked_softmax_cuda",
    "scaled_softmax_cuda",
    "scaled_upper_triang_masked_softmax_cuda",
)
# The extensions of sources.py that are imported and not loaded, each with the package that has its sources.
PREBUILT_NAMES = {
    "bias_act_cuda": "third_party.bias_act",
    "upfirdn2d_cuda": "third_party.upfirdn2d",
    "fused_act_ext": "ops.fused_act",
    "upfirdn2d_ext": "ops.upfirdn2d",
}
# The Python wrappers of the known extensions. Forks rename the folders, and keep these file names.
_WRAPPERS = ("bias_act", "upfirdn2d", "filtered_lrelu", "fused_act")
# A module with one of these names is read for known content before it runs.
_TELLING_NAMES = (
    *_WRAPPERS,
    "conv2d_gradfix",
    "grid_sample_gradfix",
    "non_leaking",
    "persistence",
    "torch_utils",
    "op",
)


def _find_prebuilt(name: str) -> ModuleSpec | None:
    return imports.stand_in(name, _fill_prebuilt) if imports.imported(PREBUILT_NAMES[name.rpartition(".")[2]]) else None


def _find_apex_module(name: str) -> ModuleSpec | None:
    # They are top-level modules: another package's `amp_C` is not apex's.
    return None if "." in name else imports.stand_in(name, _fill_apex_module)


def _rescue_prebuilt(spec: ModuleSpec) -> ModuleSpec:
    return imports.rescued(spec, _fill_prebuilt)


def _rescue_apex_module(spec: ModuleSpec) -> ModuleSpec:
    return spec if "." in spec.name else imports.rescued(spec, _fill_apex_module)


def install_hooks() -> None:
    """Activate this process only. Repairs wait until it shows known content. Safe to repeat."""
    imports.after("torch.utils.cpp_extension", _patch_torch_loader)
    imports.after("custom_ops", _patch_nvidia_loader)
    for name in PREBUILT_NAMES:
        imports.supply(name, _find_prebuilt)
        imports.review(name, _rescue_prebuilt)
    for name in APEX_MODULES:
        imports.supply(name, _find_apex_module)
        imports.review(name, _rescue_apex_module)
    apex_finder.install()
    pickles.install()
    imports.before("apex", _notice_apex)
    imports.after("apex.normalization.fused_layer_norm", _mend_apex_norms)
    imports.after("fairseq.optim.fused_adam", apex_finder.keep_fairseq_adam)
    imports.after("deepspeed.ops.adam.fused_adam", _answer_deepspeed)
    for name in _TELLING_NAMES:
        imports.before(name, _notice_module)
    imports.before("torch", _notice_program)
    imports.after("torch", _notice_checkpoints)
    imports.after("torch", _watch_classes)
    imports.after("torch", _watch_modules)


def pass_to_children() -> None:
    """Make every Python started from this environment call `activate`, through startup/sitecustomize.py."""
    if os.pathsep in STARTUP_FOLDER:
        raise RuntimeError(
            f"fusedops is installed under {STARTUP_FOLDER!r}, and PYTHONPATH cannot hold a path with {os.pathsep!r}. "
            "Install it in a folder without that character."
        )
    existing = os.environ.get("PYTHONPATH", "")
    if STARTUP_FOLDER not in existing.split(os.pathsep):
        os.environ["PYTHONPATH"] = STARTUP_FOLDER + os.pathsep + existing if existing else STARTUP_FOLDER


def activate() -> None:
    """Serve known extensions, speed up known networks and make the additive repairs, here and in child processes."""
    check_switches()
    pass_to_children()
    imports.attempt("its repairs", _start_repairs)
    install_hooks()
    for name, module in list(sys.modules.items()):
        if name.rpartition(".")[2] in _WRAPPERS and not name.startswith("fusedops."):
            imports.attempt(f"its extension for {name}", _serve_late, module)
