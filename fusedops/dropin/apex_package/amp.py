"""apex.amp."""

from __future__ import annotations

import contextlib
import functools
from collections import OrderedDict
from types import SimpleNamespace
from typing import Any, Iterator

import torch
from torch import Tensor, distributed

from fusedops._compat import AUTOCAST_ALWAYS_CACHES
from fusedops.dropin.apex_package import casts, masters
from fusedops.dropin.apex_package.casts import disable_casts, float_function, half_function, promote_function
from fusedops.dropin.apex_package.fp16_utils import convert_network
from fusedops.dropin.apex_package.masters import master_params
from fusedops.dropin.apex_package.scaling import LossScaler
from fusedops.dropin.apex_package.stepping import Stash

__all__ = [
    "_amp_state",
    "disable_casts",
    "float_function",
    "half_function",
    "init",
    "initialize",
    "load_state_dict",
    "master_params",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "scale_loss",
    "state_dict",
]

_OPTIONS = ("cast_model_type", "patch_torch_functions", "keep_batchnorm_fp32", "master_weights", "loss_scale")
_LEVELS = {
    "O0": (torch.float32, False, None, False, 1.0),
    "O1": (None, True, None, None, "dynamic"),
    "O2": (torch.float16, False, True, True, "dynamic"),
    "O3": (torch.float16, False, False, False, 1.0),
}

_handle = SimpleNamespace(_deactivate=casts.turn_off, _disable_casts=disable_casts)
_amp_state = SimpleNamespace(verbosity=1, loss_scalers=[], handle=_handle)

register_half_function = functools.partial(casts.register, half_function)
register_float_function = functools.partial(casts.register, float_function)
register_promote_function = functools.partial(casts.register, promote_function)


def _is_distributed() -> bool:
    return bool(distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1)


def _say(text: str) -> None:
    if _amp_state.verbosity > 0:
        print(text)


def _options(opt_level: str, overrides: tuple[Any, ...]) -> SimpleNamespace:
    level = str(opt_level).strip().upper()
    if level not in _LEVELS:
        raise RuntimeError(f"opt_level must be O0, O1, O2 or O3, with the letter O and not a zero, got {opt_level!r}.")
    values = (default if given is None else given for default, given in zip(_LEVELS[level], overrides))
    options = SimpleNamespace(enabled=True, opt_level=level, **dict(zip(_OPTIONS, values)))
    keep = options.keep_batchnorm_fp32  # Programs pass it on from their command line, as text.
    if str(keep).lower() not in ("true", "false", "none"):
        raise ValueError(f"keep_batchnorm_fp32 must be True, False or None, got {keep!r}.")
    options.keep_batchnorm_fp32 = {"true": True, "false": False}.get(str(keep).lower())
    scaler = LossScaler(options.loss_scale)
    options.loss_scale = "dynamic" if scaler.dynamic else scaler.loss_scale()
    return options


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, (list, tuple)) else [value]


def _check(models: list[Any], optimizers: list[Any], options: SimpleNamespace) -> None:
    for model in models:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"models must be a module or a list of modules, got {type(model).__name__}.")
        if options.cast_model_type and isinstance(model, torch.nn.parallel.DistributedDataParallel):
            raise RuntimeError("The model is in DistributedDataParallel. Call amp.initialize first, then wrap it.")
    for optimizer in optimizers:
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"optimizers must be an optimizer or a list of them, got {type(optimizer).__name__}.")
        if "_amp_stash" in vars(optimizer) or hasattr(optimizer, "loss_scaler"):
            raise RuntimeError("This optimizer already scales its loss. Give amp.initialize a plain one, once.")


def _prepare_model(model: torch.nn.Module, options: SimpleNamespace, outputs: torch.dtype | None) -> None:
    dtype = options.cast_model_type or None
    if dtype and options.keep_batchnorm_fp32:
        convert_network(model, dtype)
    elif dtype:
        model.to(dtype)
    if dtype:
        masters.keep_in_state_dict(model)
    if dtype or outputs:
        vars(model)["forward"] = casts.CastingForward(model.forward, dtype, outputs or torch.float32)
    if options.patch_torch_functions and AUTOCAST_ALWAYS_CACHES:
        model.register_forward_pre_hook(casts.forget_cast_weights)


def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: Any = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
) -> Any:
    """Change the models and optimizers in place for mixed precision, and return them as they were given."""
    result = models if optimizers is None else (models, optimizers)
    if not enabled:
        _amp_state.opt_properties = SimpleNamespace(enabled=False, opt_level=None)
        return result
    overrides = (cast_model_type, patch_torch_functions, keep_batchnorm_fp32, master_weights, loss_scale)
    options, models, optimizers = _options(opt_level, overrides), _listed(models), _listed(optimizers)
    _check(models, optimizers, options)
    limits: dict[str, Any] = {"min_loss_scale": min_loss_scale, "max_loss_scale": max_loss_scale}
    _amp_state.loss_scalers = [LossScaler(options.loss_scale, **limits) for _ in range(num_losses)]
    _amp_state.opt_properties, _amp_state.verbosity = options, verbosity
    # Ranks are later made equal by a broadcast of the rounded weights, so their masters must start from those.
    exact = {} if _is_distributed() else {p: p.detach() for each in optimizers for p in master_params(each)}
    for model in models:
        _prepare_model(model, options, cast_model_outputs)
    for optimizer in optimizers:
        stash = Stash(optimizer, bool(options.master_weights))
        if options.master_weights:
            stash.masters.adopt(exact)
        if optimizer.state and options.cast_model_type:
            optimizer.load_state_dict(optimizer.state_dict())  # torch casts the state to the parameters' dtypes.
    if options.patch_torch_functions:
        casts.turn_on({p.device.type for model in models for p in model.parameters()} or ["cuda"])
    if not _is_distributed() or distributed.get_rank() == 0:
        _say(f"Selected optimization level {options.opt_level}, with loss scale {options.loss_scale}.")
    return result


def init(enabled: bool = True, *_: object, **__: object) -> SimpleNamespace:
    """The older way to turn O1's casts on. It scales no loss."""
    if enabled:
        casts.turn_on(["cuda"])
    return _handle


@contextlib.contextmanager
def scale_loss(
    loss: Tensor,
    optimizers: Any,
    loss_id: int = 0,
    model: object = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    """Give the loss to call `backward` on. Afterwards the optimizers' gradients are unscaled."""
    if not hasattr(_amp_state, "opt_properties"):
        raise RuntimeError("amp.scale_loss needs amp.initialize(model, optimizer) to have been called.")
    if not _amp_state.opt_properties.enabled:
        yield loss
        return
    if not all(hasattr(optimizer, "_amp_stash") for optimizer in _listed(optimizers)):
        raise RuntimeError("amp.scale_loss got an optimizer that amp.initialize has not seen. Pass it there too.")
    if loss_id >= len(_amp_state.loss_scalers):
        raise IndexError(f"loss_id is {loss_id}. Give amp.initialize num_losses={loss_id + 1} or more.")
    scaler, stashes = _amp_state.loss_scalers[loss_id], [optimizer._amp_stash for optimizer in _listed(optimizers)]
    if not (scaler.dynamic or scaler.loss_scale() != 1 or _amp_state.opt_properties.master_weights):
        stashes = []  # Nothing is scaled or copied.
    seen: set[Tensor] = set()
    for stash in stashes:
        stash.set_aside(seen)
    try:
        yield loss.float() * scaler.loss_scale()
    except BaseException:
        for stash in stashes:
            stash.put_back()
        raise
    if delay_unscale or not stashes:
        return
    for stash in stashes:
        stash.unscale(scaler)
    if not delay_overflow_check and scaler.update_scale():
        # Programs search their logs for apex's words.
        message = (
            f"Gradient overflow.  Skipping step, loss scaler {loss_id} reducing loss scale to {scaler.loss_scale()}"
        )
        for stash in stashes:
            stash.skip = functools.partial(_say, message)


def state_dict(destination: dict[str, Any] | None = None) -> dict[str, Any]:
    state = OrderedDict() if destination is None else destination
    for index, scaler in enumerate(_amp_state.loss_scalers):
        state[f"loss_scaler{index}"] = {"loss_scale": scaler.loss_scale(), "unskipped": scaler._unskipped}
    return state


def load_state_dict(state_dict: dict[str, Any]) -> None:
    others, scalers = [key for key in state_dict if "loss_scaler" not in key], _amp_state.loss_scalers
    if others:
        raise RuntimeError(f"amp.load_state_dict needs what amp.state_dict() returned, got the keys {others}.")
    if len(state_dict) != len(scalers):
        print(f"Warning: the state dict has {len(state_dict)} loss scalers, and num_losses is {len(scalers)}.")
    for scaler, saved in zip(scalers, state_dict.values()):
        scaler.load_state_dict({"_loss_scale": saved["loss_scale"], "_unskipped": saved["unskipped"]})
