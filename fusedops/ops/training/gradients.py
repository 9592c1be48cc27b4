"""The autograd.Function for an op whose higher derivatives have no closed form. It keeps only the op's inputs.

The functions here take tensors or None, and return a tuple of the same. The op's reference runs during the backward
pass, so its intermediate results take memory for one op at a time.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor

from fusedops._compat import without_autocast
from fusedops.ops.routes import reaches_kernel, tensors_among

Tensors = Tuple[Optional[Tensor], ...]
Function = Callable[..., Tensors]
# Takes the inputs, which of them want a gradient, and the results' gradients. Returns the inputs' gradients.
Gradient = Callable[[Tensors, Sequence[bool], Tensors], Tensors]


def by_autograd(reference: Function, inputs: Tensors, wanted: Sequence[bool], gradients: Tensors) -> Tensors:
    keeps_graph = torch.is_grad_enabled()

    def alias(t: Tensor, is_wanted: bool) -> Tensor:
        """One input may have been made from another. Derivatives for aliases leave out such paths."""
        return t.view_as(t) if keeps_graph and t.requires_grad else t.detach().requires_grad_(is_wanted)

    with torch.enable_grad(), without_autocast(tensors_among(inputs)[0]):
        own: list[Any] = [None if t is None else alias(t, is_wanted) for t, is_wanted in zip(inputs, wanted)]
        pairs = [
            (y, dy) for y, dy in zip(reference(*own), gradients) if dy is not None and y is not None and y.requires_grad
        ]
        if not pairs:
            return (None,) * len(inputs)
        results, given = zip(*pairs)
        leaves = [t for t, is_wanted in zip(own, wanted) if is_wanted]
        found = iter(torch.autograd.grad(results, leaves, given, create_graph=keeps_graph, allow_unused=True))
    return tuple(next(found) if is_wanted else None for is_wanted in wanted)


class Differentiable(NamedTuple):
    compute: Function
    reference: Function  # The same results by ops that autograd can follow. It gives what no kernel does.
    first: Gradient | None = None  # A kernel. It may decline, with an empty tuple, if `is_derivative`.
    second: Gradient | None = None  # The Gradient of `first`.
    is_derivative: bool = False

    def __call__(self, *inputs: Tensor | None) -> Tensors:
        results: Tensors = _Function.apply(self, *inputs)
        return results

    def gradients(self, inputs: Tensors, wanted: Sequence[bool], incoming: Tensors) -> Tensors:
        first, count = self.first, len(inputs)
        if first is not None and reaches_kernel((*inputs, *incoming)):
            if not torch.is_grad_enabled():
                return first(inputs, wanted, incoming) or by_autograd(self.reference, inputs, wanted, incoming)
            if not self.is_derivative:
                derivative = Differentiable(
                    lambda *both: first(both[:count], wanted, both[count:]),
                    lambda *both: by_autograd(self.reference, both[:count], wanted, both[count:]),
                    self.second,
                    is_derivative=True,
                )
                return derivative(*inputs, *incoming)
        return by_autograd(self.reference, inputs, wanted, incoming)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Differentiable, *inputs: Tensor | None) -> Tensors:
        ctx.op = op
        ctx.save_for_backward(*inputs)
        ctx.set_materialize_grads(False)
        return op.compute(*inputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> Tensors:
        if not tensors_among(incoming):
            return (None,) * len(ctx.needs_input_grad)
        return (None, *ctx.op.gradients(ctx.saved_tensors, ctx.needs_input_grad[1:], incoming))
