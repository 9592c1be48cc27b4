"""Describes a module and its children for their twins, once it has found them plain enough."""

from __future__ import annotations

import copy
import operator
from types import FunctionType, SimpleNamespace

import torch
from torch import Tensor, nn

from fusedops.graphs.keys import is_opaque
from fusedops.networks import callees, definitions, recognition, torch_layers
from fusedops.networks.methods import Method, Shape, Unshaped
from fusedops.networks.steps import Unusual, is_contiguous
from fusedops.networks.twins import Blueprint


def _has_shape(tensor: Tensor, shape: Shape, sizes: dict[str, int]) -> bool:
    """It adds to `sizes` the names that it meets."""
    if isinstance(shape, Unshaped):
        return shape is Unshaped.ANY or not tensor.requires_grad
    if tensor.dim() != len(shape):
        return False
    for wanted, found in zip(shape, tensor.shape):
        if found != (wanted if isinstance(wanted, int) else sizes.setdefault(wanted, found)):
            return False
    return True


def _check_attributes(kind: type, method: Method, read: frozenset[str], attributes: dict[str, object]) -> None:
    sizes = {name: value for name, value in attributes.items() if type(value) is int}
    for name, value in attributes.items():
        shape = None if method.tensors is None else method.tensors.get(name)
        if not isinstance(value, Tensor):
            is_usual = value is None or (shape is None and not (name in read and is_opaque(value)))
        elif shape is not None:
            is_usual = value.dtype is torch.float32 and is_contiguous(value) and _has_shape(value, shape, sizes)
        else:
            is_usual = method.tensors is None or name not in read
        if not is_usual:
            raise Unusual(f"{kind.__name__}.{name} has an unusual type, shape or memory layout")


def _nested_settings(module: nn.Module, method: Method) -> dict[str, object]:
    """Stand-ins for the objects that the method reads settings from, with those settings alone."""
    root = SimpleNamespace()
    for path in method.nested_settings:
        (*way, name), value, holder = path.split("."), operator.attrgetter(path)(module), root
        if is_opaque(value):
            raise Unusual(f"{type(module).__name__}.{path} is not a number or a string")
        for part in way:
            holder = vars(holder).setdefault(part, SimpleNamespace())
        setattr(holder, name, copy.deepcopy(value))
    return vars(root)


def _has_faithful_twin(module: nn.Module) -> bool:
    """A fork's `forward` may go through a collection where no known one does."""
    if type(module) in (nn.ModuleList, nn.Sequential):
        return all(layer is not None for layer in module._modules.values())
    return not (hasattr(module, "__len__") or hasattr(module, "__iter__"))


def blueprint_of(module: nn.Module, function: FunctionType, parent: Method | None = None) -> Blueprint:
    """For a module that has been recognised, and its `forward`."""
    kind, state = type(module), vars(module)
    method = recognition.method_of_layer(function, kind)
    assert method is not None
    if method.is_fork and not all(map(_has_faithful_twin, module.modules())):
        raise Unusual("it has another collection than a full list of layers")
    if method is recognition.SEQUENCE and parent is not None:
        method = method._replace(step=parent.sequence_step)
    public = {name: value for name, value in state.items() if not name.startswith("_")}
    absent = dict.fromkeys(name for name, child in state["_modules"].items() if child is None)
    attributes = {**public, **state["_parameters"], **state["_buffers"], **absent}
    nested = _nested_settings(module, method)
    _check_attributes(kind, method, callees.attributes_read(function.__code__).difference(nested), attributes)
    helpers = recognition.helpers_of(function, kind) or {}
    if not helpers.keys().isdisjoint([*attributes, *state["_modules"]]):
        raise Unusual(f"one of the methods of {kind.__name__} has the name of an attribute")
    if function in torch_layers.METHODS and not torch_layers.is_usual(attributes):
        raise Unusual(f"one of its {kind.__name__} layers works in place, or has other unusual settings")
    tensors = [name for name, value in attributes.items() if isinstance(value, Tensor)]
    settings = {name: copy.deepcopy(value) for name, value in attributes.items() if not is_opaque(value)}
    children = {
        name: blueprint_of(child, definitions.unwrapped(type(child).forward), method)
        for name, child in state["_modules"].items()
        if child is not None
    }
    variant = definitions.identity_of(function).variant if method.spellings else None
    if variant is not None:
        variants = {name: child.variant for name, child in children.items()}
        obstacle = variant.obstacle({**attributes, **state["_modules"]}, variants)
        if obstacle:
            raise Unusual(f"{kind.__name__}: {obstacle}")
    on_twins = torch_layers.ON_TWINS.get(function, function)
    return Blueprint(method, on_twins, {**settings, **nested}, tensors, children, variant, bool(module), helpers)
