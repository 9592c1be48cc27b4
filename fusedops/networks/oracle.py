"""Computes the author's side of a check, in less memory than the program would need for that call as written.

It runs beside the program's own tensors, such as the result and its incoming gradient, and has its own copy of each. So
a network whose samples are independent takes half the batch at a time, and any network saves some tensors on the host.
"""

from __future__ import annotations

import contextlib
from typing import ContextManager, Sequence

import torch
from torch import Tensor

from fusedops.graphs.nested import bytes_of
from fusedops.networks import evaluation, offloading
from fusedops.networks.draws import Draws
from fusedops.networks.evaluation import Gradients
from fusedops.networks.plans import Path, Plan

_COPIES = 4  # Of each incoming gradient: ours and the program's, and each side's tensor that it is the gradient of.
_SPARE = 1 << 27  # Bytes, for gaps between blocks.
# In multiples of the weights. A call that needs less would lose more by having their gradients twice.
_LEAST_HALVED = 3


def _making_room(
    plan: Plan, inputs: Sequence[Tensor], path: Path, cotangents: Sequence[Tensor]
) -> ContextManager[object]:
    if not plan.is_one_node:
        return contextlib.nullcontext()
    if not path:  # No backward pass follows, so nothing need be saved.
        return torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing)
    noise = 4 * sum(torch.Size(draw.shape).numel() for draw in plan.draws or ())  # In float32, at most.
    rounded = bytes_of(inputs[plan.count :])  # A trial of what rounding does has weights of its own.
    return offloading.saving_on_host(_COPIES * bytes_of(cotangents) + noise + rounded + _SPARE)


def _at_once(
    plan: Plan, inputs: Sequence[Tensor], path: Path, cotangents: Sequence[Tensor], draws: Draws, is_exact: bool
) -> Gradients:
    mode = plan.mode(False, draws)._replace(autocast=None if is_exact else plan.autocast)
    with torch.no_grad(), _making_room(plan, inputs, path, cotangents):
        leaves = evaluation.leaves_for(plan, inputs)
        # The forward pass gets no name here, so that its result is freed before a second backward pass.
        return evaluation.backward(plan, evaluation.forward(plan, leaves, mode), path, cotangents)


def _joined(first: Tensor | None, second: Tensor | None, is_per_sample: bool) -> Tensor | None:
    if first is None or second is None:
        return None
    return torch.cat([first, second]) if is_per_sample else first + second


def evaluate(
    plan: Plan, inputs: Sequence[Tensor], path: Path, cotangents: Sequence[Tensor], draws: Draws, is_exact: bool = False
) -> Gradients:
    """As `evaluation.evaluate`, with the author's code. An exact one ignores autocast."""
    arguments, weights = inputs[: plan.count], inputs[plan.count :]
    batches = {tensor.shape[:1].numel() for tensor in arguments}
    batch = max(batches)
    is_small = path and plan.wants_weights(path[-1]) and plan.needs_less_than(_LEAST_HALVED * bytes_of(weights))
    if not plan.method.has_independent_samples or len(batches) > 1 or batch < 2 or len(path) > 1 or is_small:
        return _at_once(plan, inputs, path, cotangents, draws.once(), is_exact)

    def on(rows: slice) -> Gradients:
        own = [*(tensor[rows] for tensor in arguments), *weights]
        return _at_once(plan, own, path, [each[rows] for each in cotangents], draws.once(rows, batch), is_exact)

    firsts, seconds = on(slice(batch // 2)), on(slice(batch // 2, None))
    are_per_sample = [index < plan.count for index in path[-1].wanted] if path else [True] * len(firsts)
    return list(map(_joined, firsts, seconds, are_per_sample))
