"""Repairs to a repository's own modules, in memory. Each takes the module, and leaves one that it does not know."""

from __future__ import annotations

import collections.abc
import sys
from types import ModuleType
from typing import Any, Callable

from fusedops._versions import parse_version


def _parameters(function: Any) -> tuple[str, ...]:
    code = getattr(function, "__code__", None)
    return code.co_varnames[: code.co_argcount] if code else ()


def replace_convolutions(module: ModuleType) -> None:
    from fusedops.dropin.repairs import convolution

    if hasattr(module, "enabled") and hasattr(module, "weight_gradients_disabled"):
        for name, function in convolution.functions_for(module).items():
            if _parameters(getattr(module, name, None)) == _parameters(function):
                setattr(module, name, function)


def replace_grid_sample(module: Any) -> None:
    from fusedops.ops.grid_sample import grid_sample

    function = getattr(module, "_GridSample2dForward", None) or getattr(module, "GridSampleForward", None)
    if _parameters(getattr(function, "forward", None)) == ("ctx", "input", "grid"):
        module.grid_sample = grid_sample


def _parse_version(text: str) -> tuple[int, ...]:
    """Orders releases. A pre-release counts as its release, which is how these modules want it."""
    return parse_version(text, 3)


def lend_pkg_resources(module: ModuleType) -> Callable[[], object]:
    """Only while this module is imported: other libraries must not mistake the stand-in for the real package."""
    stand_in = sys.modules["pkg_resources"] = ModuleType("pkg_resources")
    vars(stand_in)["parse_version"] = _parse_version
    return lambda: sys.modules.pop("pkg_resources", None)


def tolerate_sampler_argument(module: ModuleType) -> None:
    from torch.utils.data import Sampler

    class TolerantSampler(Sampler):  # type: ignore[type-arg]
        def __init__(self, data_source: object = None) -> None:
            super().__init__()

    sampler: Any = getattr(module, "InfiniteSampler", None)
    if getattr(sampler, "__bases__", None) == (Sampler,):
        sampler.__bases__ = (TolerantSampler,)


def lend_torch_six(apex: ModuleType) -> Callable[[], object]:
    """The 2020 revision of apex takes two names from it. They are there only while apex is imported."""
    real = sys.modules.get("torch._six")  # Until torch 2.0 it exists, and has lost one of them.
    six = sys.modules["torch._six"] = ModuleType("torch._six")
    vars(six).update(
        {**(vars(real) if real else {}), "container_abcs": collections.abc, "string_classes": (str, bytes)}
    )
    return lambda: sys.modules.pop("torch._six") if real is None else sys.modules.update({"torch._six": real})
