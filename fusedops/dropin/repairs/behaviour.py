"""Repairs for libraries whose behaviour has changed while their names stayed. Each takes the library's module."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any, Callable

from fusedops.dropin import repairs

# Layers of the known networks, each with a member that tells it from another class of that name.
_KNOWN_LAYERS = {
    "SynthesisLayer": "affine",
    "SynthesisInput": "freqs",
    "MappingNetwork": "w_avg",
    "StyledConv": "noise",
}


def _around(owner: Any, name: str, function: Callable[..., Any]) -> None:
    """Make a method call `function(original, self, ...)`, once however often this is called."""
    original = getattr(owner, name)
    if getattr(original, "_fusedops_around", None) is not function:

        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        vars(method)["_fusedops_around"] = function
        setattr(owner, name, method)


def _with_float_betas(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    def floats(betas: Any) -> Any:
        if not any(isinstance(beta, int) for beta in betas):
            return betas
        return tuple(float(beta) if isinstance(beta, int) else beta for beta in betas)

    if "betas" in kwargs:
        kwargs["betas"] = floats(kwargs["betas"])
    elif len(args) > 3:  # After the optimizer, the parameters and the learning rate.
        args = (*args[:3], floats(args[3]), *args[4:])
    original(*args, **kwargs)


def accept_integer_betas(adam: Any) -> None:
    _around(adam.Adam, "__init__", _with_float_betas)


def accept_data_source(module: Any) -> None:
    sampler = module.Sampler

    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        following = super(sampler, self).__init__  # A subclass may have a second base that wants the arguments.
        if getattr(following, "__objclass__", None) is not object:
            following(*args, **kwargs)

    if sampler.__init__ is object.__init__:
        sampler.__init__ = initialise


def _with_local_rank(original: Callable[..., Any], parser: Any, args: Any = None, namespace: Any = None) -> Any:
    options = parser._option_string_actions
    if "--local_rank" in options and "--local-rank" not in options:
        words = sys.argv[1:] if args is None else args
        args = [w.replace("-rank", "_rank", 1) if w.partition("=")[0] == "--local-rank" else w for w in words]
        # Not additive: a program that works with torchrun may rely on its own default.
        if repairs.content_is_known():
            options["--local_rank"].default = os.environ["LOCAL_RANK"]  # argparse converts a default that is text.
    return original(parser, args, namespace)


def accept_local_rank(argparse: Any) -> None:
    """torch.distributed.launch now spells it with a hyphen, and torchrun only sets a variable."""
    if "LOCAL_RANK" in os.environ:  # Both launchers set it.
        _around(argparse.ArgumentParser, "parse_known_args", _with_local_rank)


def allow_namespace(torch: Any) -> None:
    """A Namespace only holds attributes, so weights_only stays as safe as it was."""
    import argparse

    if hasattr(torch.serialization, "add_safe_globals"):
        torch.serialization.add_safe_globals([argparse.Namespace])


def _with_shared_buffers(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    if self.broadcast_buffers or not kwargs.get("init_sync", True):
        return
    if any(hasattr(layer, _KNOWN_LAYERS.get(type(layer).__name__, "")) for layer in self.module.modules()):
        ignored = getattr(self, "parameters_to_ignore", ())
        buffers = [buffer.detach() for name, buffer in self.module.named_buffers() if name not in ignored]
        if buffers:
            self._distributed_broadcast_coalesced(buffers, self.broadcast_bucket_size)


def share_buffers(module: Any) -> None:
    """With broadcast_buffers=False, DistributedDataParallel used to copy rank 0's buffers once, at construction.

    The known networks have random buffers and rely on that. Other networks keep today's behaviour.
    """
    synchronise = getattr(getattr(module, "_sync_module_states", None), "__code__", None)
    if synchronise is not None and "broadcast_buffers" in synchronise.co_varnames:
        _around(module.DistributedDataParallel, "__init__", _with_shared_buffers)
