"""Gives autograd a function of many tensors as one node, which keeps only its inputs.

The functions here take tensors or None, and return a tuple of the same. A twin computes the same results by ops that
autograd can follow. It runs during the backward pass, so its intermediate results take memory for one node at a time.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Optional, Sequence, Tuple

import torch
from torch import Tensor

from fusedops._compat import without_autocast
from fusedops.ops.routes import reaches_kernel, tensors_among

Tensors = Tuple[Optional[Tensor], ...]
Function = Callable[..., Tensors]
# Takes the inputs, which of them want a gradient, and the results' gradients. Returns the inputs' gradients.
Gradient = Callable[[Tensors, Sequence[bool], Tensors], Tensors]


def by_autograd(twin: Function, inputs: Tensors, wanted: Sequence[bool], gradients: Tensors) -> Tensors:
    keeps_graph = torch.is_grad_enabled()

    def alias(t: Tensor, is_wanted: bool) -> Tensor:
        """One input may have been made from another. Derivatives for aliases leave out such paths."""
        return t.view_as(t) if keeps_graph and t.requires_grad else t.detach().requires_grad_(is_wanted)

    with torch.enable_grad(), without_autocast(tensors_among(inputs)[0]):
        own: list[Any] = [None if t is None else alias(t, is_wanted) for t, is_wanted in zip(inputs, wanted)]
        pairs = [
            (y, dy) for y, dy in zip(twin(*own), gradients) if dy is not None and y is not None and y.requires_grad
        ]
        if not pairs:
            return (None,) * len(inputs)
        results, given = zip(*pairs)
        leaves = [t for t, is_wanted in zip(own, wanted) if is_wanted]
        found = iter(torch.autograd.grad(results, leaves, given, create_graph=keeps_graph, allow_unused=True))
    return tuple(next(found) if is_wanted else None for is_wanted in wanted)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Function, gradient: Gradient, *inputs: Tensor | None) -> Tensors:
        ctx.gradient = gradient
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return compute(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Tensors:
        if not tensors_among(gradients):
            return (None,) * len(ctx.needs_input_grad)
        return (None, None, *ctx.gradient(ctx.saved_tensors, ctx.needs_input_grad[2:], gradients))


def node(compute: Function, gradient: Gradient, *inputs: Tensor | None) -> Tensors:
    results: Tensors = _Node.apply(compute, gradient, *inputs)
    return results


def recomputed(compute: Function, twin: Function, *inputs: Tensor | None) -> Tensors:
    return node(compute, functools.partial(by_autograd, twin), *inputs)


def with_kernels(
    compute: Function, gradient: Gradient, twin: Function, *inputs: Tensor | None, second: Gradient | None = None
) -> Tensors:
    """`gradient` gives first derivatives, and `second` is the Gradient of that. The twin gives any further ones, and
    those for which `second` returns an empty tuple."""
    count = len(inputs)

    def differentiate(saved: Tensors, wanted: Sequence[bool], gradients: Tensors) -> Tensors:
        if not reaches_kernel((*saved, *gradients)):
            return by_autograd(twin, saved, wanted, gradients)
        if not torch.is_grad_enabled():
            return gradient(saved, wanted, gradients)

        def again(both: Tensors, wanted_again: Sequence[bool], pulls: Tensors) -> Tensors:
            is_last = not torch.is_grad_enabled() and reaches_kernel((*both, *pulls))
            return (second(both, wanted_again, pulls) if second and is_last else ()) or by_autograd(
                lambda *own: by_autograd(twin, own[:count], wanted, own[count:]), both, wanted_again, pulls
            )

        return node(lambda *both: gradient(both[:count], wanted, both[count:]), again, *saved, *gradients)

    return node(compute, differentiate, *inputs)
