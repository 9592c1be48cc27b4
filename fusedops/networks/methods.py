"""What a family states about each of its known methods."""

from __future__ import annotations

import enum
from typing import Any, Callable, Mapping, NamedTuple, Tuple, Union

from torch import Tensor

from fusedops.graphs.slots import Role
from fusedops.networks.draws import Draws


class AsWritten(str):
    """The reason why a call is left to the author's code."""


class Unshaped(enum.Enum):
    ANY = enum.auto()
    FILTER = enum.auto()  # Of any shape, and needing no gradient.


# A name in a shape stands for the same size throughout a module, and for its attribute if it has one of that name.
Shape = Union[Tuple[Union[int, str], ...], Unshaped]


class Method(NamedTuple):
    """The defaults are those of a method that runs as written, on its fused children."""

    # The fused form. flow.py says what it takes and returns.
    step: Callable[..., Any] | None = None
    # The float32 tensors that a step may read from the module. It takes every other attribute for a number or a string.
    tensors: Mapping[str, Shape] | None = None
    # The program's own calls of it are accelerated, and not only those that another known method makes.
    is_entry: bool = False
    # It only hands feature maps from one child to the next, so those may leave their last pass to the next.
    is_chain: bool = False
    # For a whole network: the pool of its graphs. A discriminator that is being trained takes the main one.
    role: Role | None = None
    # The memory layout of its arguments has no bearing on that of its result.
    ignores_layout: bool = False
    # For a method that draws random numbers: makes a version of it that takes them from the call's Draws.
    drawing: Callable[[Callable[..., Any], Draws], Callable[..., Any]] | None = None
    # The buffers, in any of its modules, that a call with these arguments may update.
    averages: Callable[[Mapping[str, Any]], tuple[str, ...]] = lambda _: ()
    # Whether the repository's `no_weight_gradients` leaves the gradients of the call's arguments as they are.
    ignores_weight_switch: Callable[[Any, Mapping[str, Any]], bool] = lambda *_: False
    # If given, the step reads no value of its tensor arguments, and this makes the result from the step's and the first
    # argument, under plain autograd.
    finish: Callable[[Any, Tensor], Tensor] | None = None
    # Takes the author's function, a way to call it accelerated, and the program's arguments.
    entry: Callable[..., Any] | None = None
    # Why a call with these arguments, by name, has no fused form, if it has none.
    obstacle: Callable[[Any, Mapping[str, Any]], str | None] = lambda *_: None
