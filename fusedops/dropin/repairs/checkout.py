"""Repairs to a repository's own modules. Each takes the module, and leaves one that it does not know."""

from __future__ import annotations

import sys
from typing import Any, Callable


def _parameters(function: Any) -> tuple[str, ...]:
    code = getattr(getattr(function, "__wrapped__", function), "__code__", None)
    return code.co_varnames[: code.co_argcount] if code else ()


def _is_in_known_checkout(module: Any) -> bool:
    from pathlib import Path

    from fusedops.dropin import content

    return "torch" in sys.modules and content.has_known_sources(Path(module.__file__).parent)


def _arguments_of(operator: str) -> list[str]:
    """Empty if this torch lacks the operator."""
    schemas = sys.modules["torch"]._C._jit_get_schemas_for_operator(f"aten::{operator}")
    return [argument.name for schema in schemas for argument in schema.arguments]


def _put(module: Any, name: str, function: Callable[..., Any]) -> None:
    """The function takes the module's name, so that a pickle of it refers to the repository and not to fusedops."""
    function.__module__, function.__name__, function.__qualname__ = module.__name__, name, name
    setattr(module, name, function)


def replace_convolutions(module: Any) -> None:
    has_switches = hasattr(module, "enabled") and hasattr(module, "weight_gradients_disabled")
    # The module's own path is built on this operator.
    if has_switches and _is_in_known_checkout(module) and not _arguments_of("cudnn_convolution_backward_weight"):
        from fusedops.dropin.repairs import convolution

        for name, function in convolution.functions_for(module).items():
            if _parameters(getattr(module, name, None)) == _parameters(function):
                _put(module, name, function)


def _declines_its_own_path(module: Any) -> bool:
    """ADA's module refuses any torch that it was not written for, and then has no second derivative."""
    import warnings

    if not hasattr(module, "_should_use_custom_op"):
        return False
    enabled, module.enabled = module.enabled, True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return not module._should_use_custom_op()
    finally:
        module.enabled = enabled


def replace_grid_sample(module: Any) -> None:
    function = getattr(module, "_GridSample2dForward", None) or getattr(module, "GridSampleForward", None)
    if _parameters(getattr(function, "forward", None)) != ("ctx", "input", "grid") or not _is_in_known_checkout(module):
        return
    if "output_mask" in _arguments_of("grid_sampler_2d_backward") or _declines_its_own_path(module):
        from fusedops.ops.grid_sample import grid_sample as ours

        def grid_sample(input: Any, grid: Any) -> Any:  # A function of its own, since _put renames it.
            return ours(input, grid)

        _put(module, "grid_sample", grid_sample)


def index_sigmas_from_any_device(module: Any) -> None:
    """score_sde's samplers index a table on the CPU with time steps on the GPU, which torch used to allow."""
    sde = getattr(module, "VESDE", None)
    if "discrete_sigmas" not in getattr(getattr(getattr(sde, "__init__", None), "__code__", None), "co_names", ()):
        return
    if not hasattr(sys.modules["torch"]._C, "_disabled_torch_function_impl"):
        return
    from fusedops.dropin.repairs.tables import Table

    def get(self: Any) -> Any:
        sigmas = vars(self)["discrete_sigmas"]
        return sigmas.as_subclass(Table) if type(sigmas).__name__ == "Tensor" and not sigmas.is_cuda else sigmas

    # The instance keeps a plain tensor, so a pickle of it does not refer to fusedops.
    module.VESDE.discrete_sigmas = property(get, lambda self, value: vars(self).update(discrete_sigmas=value))
