"""Computes a call, or one of its derivatives, op by op: fused or as written, and apart from the program's autograd."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, ContextManager, Iterator, List, NamedTuple, Optional, Sequence

import torch
from torch import Tensor

from fusedops._compat import without_autocast
from fusedops.graphs import cuda
from fusedops.graphs.nested import tensors_in
from fusedops.networks import modes
from fusedops.networks.draws import Draws
from fusedops.networks.plans import Level, Path, Plan
from fusedops.ops.replay import at_each_launch

Gradients = List[Optional[Tensor]]  # For the inputs that a path's last level wants.


def _namespace(plan: Plan) -> dict[str, Any]:
    switch = plan.method.weight_switch
    return {} if switch is None else switch.namespace(plan.function)


def repository_switches(plan: Plan) -> dict[str, bool]:
    """The present values of the method's WeightSwitch and its companions."""
    names, switch = _namespace(plan), plan.method.weight_switch
    return {name: names[name] for name in (switch.name, *switch.companions) if name in names} if switch else {}


def is_weight_switch_on(plan: Plan) -> bool:
    switch = plan.method.weight_switch
    return switch is not None and bool(_namespace(plan).get(switch.name))


@contextlib.contextmanager
def switches_set(plan: Plan, wanted: dict[str, bool]) -> Iterator[None]:
    """Only those that differ are written, since other threads share them."""
    names = _namespace(plan)
    before = {name: names[name] for name, value in wanted.items() if names.get(name, value) != value}
    names.update({name: wanted[name] for name in before})
    try:
        yield
    finally:
        names.update(before)


class Stage(NamedTuple):
    """A forward pass, or a backward pass through it, whose autograd graph ends at `leaves`."""

    leaves: list[Tensor]
    result: Any
    mode: modes.Mode


def leaves_for(plan: Plan, inputs: Sequence[Tensor]) -> list[Tensor]:
    if not plan.needs_grad:
        return list(inputs)
    return [tensor.detach().requires_grad_(wanted) for tensor, wanted in zip(inputs, plan.requires_grad)]


def forward(plan: Plan, leaves: list[Tensor], mode: modes.Mode) -> Stage:
    with torch.set_grad_enabled(plan.needs_grad), without_autocast(leaves[0]), plan.callees.restored():
        return Stage(leaves, plan.run(leaves, mode), mode)


def differentiate(plan: Plan, earlier: Stage, level: Level, cotangent: Tensor, is_last: bool) -> Stage:
    """One backward pass. The last one's result has a graph only if grad mode is on."""
    keeps_graph, leaves = torch.is_grad_enabled(), earlier.leaves
    if not is_last:
        is_attached = keeps_graph and cotangent.requires_grad
        cotangent = cotangent if is_attached else cotangent.detach().requires_grad_()
        leaves = [*leaves, cotangent]
    differentiable = [y for y in tensors_in(earlier.result) if y.requires_grad]
    if not differentiable:
        return Stage(leaves, [None] * len(level.wanted), earlier.mode)
    earlier.mode.rules.skips_weights = not plan.wants_weights(level)
    # A fused call is only asked for what that switch leaves alone, and its unfused layers must not lose more.
    switch, is_on = plan.method.weight_switch, level.skips_weights and not earlier.mode.is_fused
    # Checks and captures take their backward passes within the program's forward pass, and so within its autocast.
    casting = without_autocast(cotangent) if plan.method.follows_autocast else contextlib.nullcontext()
    with switches_set(plan, {} if switch is None else {switch.name: is_on}), casting:
        wanted, creates_graph = [leaves[index] for index in level.wanted], keeps_graph or not is_last
        found = torch.autograd.grad(differentiable, wanted, cotangent, create_graph=creates_graph, allow_unused=True)
    return Stage(leaves, list(found), earlier.mode)


def backward(
    plan: Plan, stage: Stage, path: Path, cotangents: Sequence[Tensor], before_last: Callable[[], None] | None = None
) -> Gradients:
    """`cotangents` has the incoming gradient of each level. For the empty path, it gives the result's tensors."""
    for depth, (level, cotangent) in enumerate(zip(path, cotangents), 1):
        if depth == len(path) and before_last:
            before_last()
        stage = differentiate(plan, stage, level, cotangent, depth == len(path))
    return list(stage.result if path else tensors_in(stage.result))


@contextlib.contextmanager
def _sampling_memory(plan: Plan, path: Path) -> Iterator[None]:
    """torch's own peak belongs to the program, so it cannot be reset."""
    cuda.start_cublas(plan.device)
    used = [cuda.allocated(plan.device)]
    with at_each_launch(lambda: used.append(cuda.allocated(plan.device))):
        yield
    plan.similar.needs[path] = max(*used, cuda.allocated(plan.device)) - used[0]


def measuring(plan: Plan, path: Path) -> ContextManager[None]:
    """Learn the memory that a fused computation needs, the first time that it runs."""
    is_wanted = plan.method.pool is not None and path not in plan.similar.needs
    return _sampling_memory(plan, path) if is_wanted else contextlib.nullcontext()


def evaluate(plan: Plan, inputs: Sequence[Tensor], path: Path, cotangents: Sequence[Tensor], draws: Draws) -> Gradients:
    """Fused, and from the inputs alone."""
    with measuring(plan, path), torch.no_grad():
        return backward(plan, forward(plan, leaves_for(plan, inputs), plan.mode(True, draws)), path, cotangents)


def cotangents_like(plan: Plan, inputs: Sequence[Tensor], path: Path) -> list[cuda.Input]:
    """The first level's is like the result, and a later one's like the input that the level before it wants."""
    if not path:
        return []
    result = plan.result_like or (inputs[0].shape, inputs[0].dtype)  # `Method.finish` keeps those of its argument.
    earlier = [inputs[level.wanted[0]] for level in path[:-1]]
    return [cuda.Input(*result), *(cuda.Input(tensor.shape, tensor.dtype) for tensor in earlier)]


def made_up_cotangents(plan: Plan, inputs: Sequence[Tensor], path: Path, generator: torch.Generator) -> list[Tensor]:
    """Of sizes at which float16 layers neither underflow, as some do under a real loss, nor overflow."""
    likes = cotangents_like(plan, inputs, path)
    made = [torch.randn(like.shape, dtype=like.dtype, device=plan.device, generator=generator) for like in likes]
    for first in made[:1]:
        first.mul_(first.shape[1:].numel() ** -0.5)
    return made
