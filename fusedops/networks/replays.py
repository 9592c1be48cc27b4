"""Replays a planned call, and the derivatives that the program takes of it, as CUDA graphs.

A graph reads the weights where they lie, and transforms them on every replay, so edits in place need no new graph. The
arguments and the random numbers are copied in. A derivative is recorded as a graph for each of its passes, the forward
one first, and each reads what the earlier ones have left in the pool.
"""

from __future__ import annotations

import functools
from typing import Any, Hashable, Sequence

import torch
from torch import Tensor

from fusedops._settings import GRAPHS
from fusedops.graphs import cuda, keys, policy, slots
from fusedops.graphs.cuda import Input, Pass
from fusedops.graphs.nested import bytes_of, tensors_in
from fusedops.graphs.policy import State
from fusedops.networks import evaluation, log
from fusedops.networks.draws import Draws
from fusedops.networks.evaluation import Gradients
from fusedops.networks.methods import Pool
from fusedops.networks.plans import Path, Plan


def _like(tensor: Tensor) -> Input:
    return Input(tensor.shape, tensor.dtype)


def are_possible(plan: Plan) -> bool:
    if plan.pool is None:
        return False
    if not (GRAPHS.is_on() and cuda.can_replay_on(plan.device)):
        plan.why_no_graph = f"graphs need torch 2.3, {GRAPHS.name} on, and no capture of the program's own"
        return False
    return True


class Replays:
    """For one call."""

    def __init__(self, plan: Plan, inputs: list[Tensor]) -> None:
        assert plan.pool is not None
        self._plan, self._inputs, self._key = plan, inputs, keys.key_for(plan, inputs[plan.count :])
        self._slot = slots.slot(plan.device, plan.pool.name, is_small=plan.pool is Pool.MAPPING_AND_AUGMENT)
        self._count = plan.count if plan.method.finish is None else 0  # Of the arguments that a graph reads.
        self._token = object()
        self.paths: tuple[Path, ...] = tuple(plan.paths) if plan.is_one_node else ((),)

    def exist(self) -> bool:
        return bool(self.paths) and self._slot.has(self._key, map(self._recording_for, self.paths))

    def can_give(self, path: Path) -> bool:
        return path in self.paths and are_possible(self._plan)

    def free_memory(self) -> None:
        """The call holds none. It is the pool's."""

    def are_worth_capturing(self) -> bool:
        """Counts a call that has no graph. An earlier one has let cuDNN choose its kernels, which it cannot in a
        capture, and has shown what the call draws and which derivatives follow."""
        plan, most = self._plan, self._plan.method.most_replayed
        is_bound_by_gpu = not plan.needs_grad and self._count > 0 and self._inputs[0].shape[:1] > (most,)
        state = self._slot.count_call(self._key, is_bound_by_gpu)
        if state is State.BOUND_BY_GPU:
            plan.why_no_graph = f"a batch of more than {most} keeps the GPU busy without one"
        return state is State.DUE and plan.draws is not None and bool(self.paths) and self._can_capture()

    def capture(self) -> None:
        plan = self._plan
        if not self._can_capture():
            raise slots.NoGraph
        wanted: dict[Hashable, list[Pass]] = {name: self._passes(name) for name in map(self._recording_for, self.paths)}
        failure = self._slot.capture(self._key, wanted, self._need(), plan.is_one_node, self._inputs[plan.count :])
        log.note(plan.function, f"has no CUDA graph: {failure}" if failure else "is replayed as a CUDA graph")
        if failure:
            plan.why_no_graph = failure
            raise slots.NoGraph

    def forward(self, inputs: Sequence[Tensor], draws: Draws) -> Any:
        """What `Plan.begin` gives."""
        return self._slot.replay(
            self._key, self._recording_for(self.paths[0]), [self._given(inputs, draws)], self._token
        )

    def derivative(
        self, inputs: Sequence[Tensor], path: Path, cotangents: Sequence[Tensor], draws: Draws, is_trial: bool = False
    ) -> Gradients:
        """A trial has other inputs than the call's forward pass."""
        given = [self._given(inputs, draws), *([cotangent] for cotangent in cotangents)]
        return list(
            self._slot.replay(self._key, self._recording_for(path), given, object() if is_trial else self._token)
        )

    def evaluate(self, inputs: Sequence[Tensor], path: Path, cotangents: Sequence[Tensor], draws: Draws) -> Gradients:
        """As `evaluation.evaluate`."""
        plan = self._plan
        if not self.exist():
            self.capture()
        if plan.is_one_node and path:
            return self.derivative(inputs, path, cotangents, draws, is_trial=True)
        leaves = evaluation.leaves_for(plan, inputs)
        with torch.set_grad_enabled(plan.needs_grad):
            result = plan.end(self.forward(inputs, draws), leaves)
        with torch.no_grad():
            return evaluation.backward(plan, evaluation.Stage(leaves, result, plan.mode(True, draws)), path, cotangents)

    def _can_capture(self) -> bool:
        obstacle = self._slot.obstacle(self._key, self._need(), self._plan.is_one_node)
        if obstacle:
            self._plan.why_no_graph = obstacle
            log.note(self._plan.function, f"has no CUDA graph: {obstacle}")
        return not obstacle

    def _recording_for(self, path: Path) -> Path:
        """A first derivative is a pass of the second one that follows it."""
        return max((known for known in self.paths if known[: len(path)] == path), key=len)

    def _given(self, inputs: Sequence[Tensor], draws: Draws) -> list[Tensor]:
        return [*inputs[: self._count], *map(draws.take, self._plan.draws or ())]

    def _need(self) -> int:
        if self._plan.method.finish is not None:  # What is measured is nearly all for the part that has no graph.
            return 0
        return bytes_of(self._inputs[: self._count]) + max(self._plan.similar.needs.get(path, 0) for path in self.paths)

    def _passes(self, path: Path) -> list[Pass]:
        plan, count = self._plan, self._count
        noise = [Input(draw.shape, draw.dtype) for draw in plan.draws or ()]
        given = [*map(_like, self._inputs[:count]), *noise]
        kept: list[evaluation.Stage] = []

        def unpacked(own: list[Tensor]) -> tuple[list[Tensor], Draws]:
            return [*own[:count], *self._inputs[count:]], Draws(plan.device).again(own[count : len(given)])

        def without_gradient(own: list[Tensor]) -> Any:
            inputs, draws = unpacked(own)
            return plan.begin(inputs, plan.mode(True, draws))

        def forward(own: list[Tensor]) -> list[Tensor]:
            inputs, draws = unpacked(own)
            kept[:] = [evaluation.forward(plan, evaluation.leaves_for(plan, inputs), plan.mode(True, draws))]
            return tensors_in(kept[0].result)

        def backward(depth: int, own: list[Tensor]) -> Any:
            is_last = depth == len(path) - 1
            stage = evaluation.differentiate(plan, kept.pop(), path[depth], own[0], is_last)
            kept[:] = [] if is_last else [stage]
            return stage.result

        if not path:
            return [Pass(given, without_gradient, policy.room_for_side_stream(self._need()))]
        cotangents = enumerate(evaluation.cotangents_like(plan, self._inputs, path))
        return [Pass(given, forward), *(Pass([like], functools.partial(backward, depth)) for depth, like in cotangents)]
