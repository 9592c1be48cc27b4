"""Repairs for libraries whose behaviour has changed while their names stayed. Each takes the library's module."""

from __future__ import annotations

import collections
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any, Callable

from fusedops._settings import KEEP_TF32
from fusedops._wrapping import around
from fusedops.dropin import repairs
from fusedops.dropin.repairs import callers

# Layers of the known networks, each with a member that tells it from another class of that name.
_KNOWN_LAYERS = {
    "SynthesisLayer": "affine",
    "SynthesisInput": "freqs",
    "MappingNetwork": "w_avg",
    "StyledConv": "noise",
}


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
    around(adam.Adam, "__init__", _with_float_betas)


def accept_data_source(module: Any) -> None:
    sampler = module.Sampler

    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        following = super(sampler, self).__init__  # A subclass may have a second base that wants the arguments.
        if getattr(following, "__objclass__", None) is not object:
            following(*args, **kwargs)

    if sampler.__init__ is object.__init__:
        sampler.__init__ = initialise


class _MadeOnDemand:
    """An attribute that Optimizer.__init__ sets, for a subclass that never calls that."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None or hasattr(owner, "__getattr__"):  # Such a wrapper passes the request on.
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self._name!r}")
        return vars(instance).setdefault(self._name, collections.OrderedDict())


def accept_optimizer_wrappers(module: Any) -> None:
    """Wrappers for moving averages and Lookahead skip Optimizer.__init__, which now makes the tables of hooks."""
    tables = [name for name in module.Optimizer.__init__.__code__.co_names if name.endswith("_hooks")]
    for name in [*tables, "defaults"] if tables else []:
        setattr(module.Optimizer, name, _MadeOnDemand(name))


def _with_registration(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    module = original(*args, **kwargs)
    if str(getattr(module, "__name__", "")).endswith("_plugin"):
        sys.modules.setdefault(module.__name__, module)
    return module


def register_plugins(cpp_extension: Any) -> None:
    """NVIDIA's loader compiles a plugin and then imports it by name. torch no longer puts it in sys.modules."""
    around(cpp_extension, "load", _with_registration)


def _with_integer_params(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    def integers(params: Any) -> Any:
        return [int(value) for value in params] if isinstance(params, (list, tuple)) else params

    if "params" in kwargs:
        kwargs["params"] = integers(kwargs["params"])
    return original(*args[:2], *map(integers, args[2:]), **kwargs)


def accept_float_quality(cv2: Any) -> None:
    """BasicSR draws a JPEG quality at random, as a float. OpenCV used to truncate it."""
    for name in ("imencode", "imwrite"):
        around(cv2, name, _with_integer_params)


def _with_batches(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    try:
        original(self, *args, **kwargs)
    except ValueError:
        if not (args and "torch" in sys.modules and sys.modules["torch"].is_tensor(args[0]) and args[0].dim() == 4):
            raise
        from torchvision.utils import make_grid

        original(self, make_grid(args[0].detach().float(), normalize=True).mul(255).byte(), *args[1:], **kwargs)


def accept_image_batches(module: Any) -> None:
    """wandb.Image used to lay a batch out as a normalised grid."""
    around(module.Image, "__init__", _with_batches)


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
        around(argparse.ArgumentParser, "parse_known_args", _with_local_rank)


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
        around(module.DistributedDataParallel, "__init__", _with_shared_buffers)


def _with_booleans(original: Callable[..., Any], self: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    return original(self, bool(value) if type(value) is int and value in (0, 1) else value, *args, **kwargs)


def accept_integer_booleans(types: Any) -> None:
    """click used to take 0 and 1 as the default of a boolean option."""
    around(types.BoolParamType, "convert", _with_booleans)


def _with_act1(original: Callable[..., Any], self: Any, name: str) -> Any:
    try:
        return original(self, name)
    except AttributeError:
        if name != "act1" or callers.is_library(callers.caller()):
            raise
        return sys.modules["torch"].nn.Identity()


def restore_act1(module: Any) -> None:
    """timm's `bn1` now includes the stem's activation, so what used to follow it has nothing left to do."""
    around(module.EfficientNet, "__getattr__", _with_act1)


def accept_old_messages(tensorboard: Any) -> None:
    """The compiled half of protobuf 4 refuses the classes that an old TensorBoard has. Its Python half takes them."""
    messages = Path(os.path.dirname(tensorboard.__file__ or ""), "compat", "proto", "event_pb2.py")
    if messages.is_file() and b".FieldDescriptor(" in messages.read_bytes() and importlib.util.find_spec("google._upb"):
        os.environ.setdefault("PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION", "python")


def keep_tf32(cudnn: Any) -> None:
    """Only at the user's wish, since it changes a program's rounding. `cudnn.flags` does not pass through here."""
    if KEEP_TF32.is_on():
        vars(cudnn.CudnnModule)["allow_tf32"].setter = lambda _: sys.modules["torch"]._C._set_cudnn_allow_tf32(True)


def share_the_gpu() -> None:
    """TensorFlow and JAX would take nearly all its memory for a data loader or a metric. They read these lazily."""
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
