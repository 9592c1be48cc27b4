"""Answers a repository's requests to compile a known extension with our prebuilt one.

This runs at the start of every activated process, so it imports nothing of weight until a hook fires.
"""

from __future__ import annotations

import os

from fusedops.dropin import imports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


class _Deferred:
    """A function of a sibling module, which is imported when the function is first called."""

    def __init__(self, module: str, function: str) -> None:
        self._module, self._function = f"{__name__}.{module}", function

    def __call__(self, argument: Any) -> Any:
        return getattr(__import__(self._module, fromlist=["_"]), self._function)(argument)


_patch_torch_loader = _Deferred("loaders", "patch_torch_loader")
_patch_nvidia_loader = _Deferred("loaders", "patch_nvidia_loader")
_find_prebuilt = _Deferred("loaders", "find_prebuilt")
_notice = _Deferred("recognition", "notice")
_find_apex_module = _Deferred("apex_modules", "find_module")
_notice_apex = _Deferred("apex_modules", "notice")
_answer_deepspeed = _Deferred("apex_modules", "answer_deepspeed")

APEX_MODULES = ("amp_C", "apex_C", "fused_layer_norm_cuda")
# The extensions of sources.py that have a `package`.
PREBUILT_NAMES = ("bias_act_cuda", "upfirdn2d_cuda", "fused_act_ext", "upfirdn2d_ext")
# What a known repository imports before anything of its own that needs a repair.
_FIRST_MODULES = ("torch_utils", "op", "util.datasets")


def install_hooks() -> None:
    """Activate this process only. Safe to repeat."""
    imports.after("torch.utils.cpp_extension", _patch_torch_loader)
    imports.after("custom_ops", _patch_nvidia_loader)
    for name in PREBUILT_NAMES:
        imports.supply(name, _find_prebuilt)
    for name in APEX_MODULES:
        imports.supply(name, _find_apex_module)
    imports.before("apex", _notice_apex)
    imports.after("deepspeed.ops.adam.fused_adam", _answer_deepspeed)
    for name in _FIRST_MODULES:
        imports.before(name, _notice)
        for module in imports.imported(name):
            _notice(module)


def pass_to_children() -> None:
    """Make every Python started from this environment run `install_hooks`, through startup/sitecustomize.py."""
    if os.pathsep in STARTUP_FOLDER:
        raise RuntimeError(
            f"fusedops is installed under {STARTUP_FOLDER!r}, and PYTHONPATH cannot hold a path with {os.pathsep!r}. "
            "Install it in a folder without that character."
        )
    existing = os.environ.get("PYTHONPATH", "")
    if STARTUP_FOLDER not in existing.split(os.pathsep):
        os.environ["PYTHONPATH"] = STARTUP_FOLDER + os.pathsep + existing if existing else STARTUP_FOLDER


def activate() -> None:
    """Serve known extensions in this process and in those it starts. Call it before importing the repository's ops."""
    pass_to_children()
    install_hooks()
