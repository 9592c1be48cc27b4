"""Gives autograd a whole network's call as one node, whose backward pass chooses how to find each derivative.

It is replayed or fused if the inputs are as they were and it is of a usual kind: a gradient, or the gradient of one
gradient, as for R1 and path length. Any other comes from the author's code, which runs again on the inputs' old values.
So no order of calls or edits gives another gradient than the code as written.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Iterator, NamedTuple, Sequence, Union

import torch
from torch import Tensor

from fusedops import _compat
from fusedops.graphs import slots
from fusedops.graphs.nested import refilled, tensors_in
from fusedops.graphs.policy import Fate
from fusedops.networks import checks, evaluation, recognition, repeats, replays, signatures, snapshots, surroundings
from fusedops.networks.draws import Draws
from fusedops.networks.evaluation import Gradients
from fusedops.networks.plans import SEVERAL_RESULTS, Level, Path, Plan
from fusedops.networks.state import learned
from fusedops.networks.steps import Unusual

_MAX_PATHS = 4  # That get graphs.
_LARGE_CALL = 4  # One that needs this many times its snapshot saves more than that by being fused.
Recorded = Union[replays.Replays, repeats.Repeats]


class _Edge(torch.autograd.Function):
    """Leads to a tensor's present place in the graph, which an edit in place would move. It has no memory."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.new_empty_strided(tensor.shape, [0] * tensor.dim())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient


class _Attach(torch.autograd.Function):
    """The value in the list, with its gradient going to `edge`."""

    @staticmethod
    def forward(ctx: Any, edge: Tensor, value: list[Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return value.pop()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None


def _edge_to(tensor: Tensor) -> Tensor:
    edge: Tensor = tensor if tensor.is_leaf else _Edge.apply(tensor)
    return edge


def _reached(y: Tensor, leaves: Sequence[Tensor]) -> list[int]:
    """The indices of the leaves on which y depends."""
    nodes: list[Any] = [y.grad_fn] if y.grad_fn else []
    seen = set(nodes)
    for node in nodes:
        new = {earlier for earlier, _ in node.next_functions if earlier is not None} - seen
        nodes += new
        seen |= new
    found = {id(node.variable) for node in nodes if hasattr(node, "variable")}
    return [index for index, leaf in enumerate(leaves) if id(leaf) in found]


def _apart(gradients: Gradients) -> Gradients:
    """Two weights that a step adds get two views of one gradient, and autograd would keep each as a `.grad`."""
    owners: dict[int, Tensor] = {}
    return [g if g is None or owners.setdefault(g.data_ptr(), g) is g else g.clone() for g in gradients]


class _Derivative(NamedTuple):
    """The call, or one of its first derivatives, as a function of the inputs that it reaches."""

    visit: Visit
    path: Path
    cotangents: list[Tensor]
    edges: list[Tensor]  # For each input and then each cotangent.
    reached: list[int]

    def as_node(self, value: Tensor) -> Tensor:
        """Connecting any other input would call its hooks with None."""
        self.visit.open_nodes += 1
        result: Tensor = _Node.apply(self, [value], *(self.edges[index] for index in self.reached))
        return result


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, derivative: _Derivative, value: list[Tensor], *_: Tensor) -> Tensor:
        # Saved like this, all that the call keeps is freed by the backward pass, even if the program keeps the loss.
        holder = torch.empty(0, device="cpu")
        vars(holder)["derivative"] = derivative
        ctx.save_for_backward(holder)
        ctx.set_materialize_grads(False)
        return value.pop()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        derivative: _Derivative = ctx.saved_tensors[0].derivative
        edges = zip(derivative.reached, ctx.next_functions)
        wanted = tuple(index for index, (node, _) in edges if node is not None and _compat.will_be_used(node))
        found = {}
        with derivative.visit.running_a_node():
            if cotangent is not None and wanted:
                found = dict(zip(wanted, derivative.visit.differentiate(derivative, wanted, cotangent)))
        return (None, None, *map(found.get, derivative.reached))


class Visit:
    """One call, from its forward pass to its last backward pass."""

    def __init__(self, plan: Plan, inputs: list[Tensor], draws: Draws, recorded: Recorded | None) -> None:
        self._plan, self._inputs, self._draws, self._recorded = plan, inputs, draws, recorded
        self._kept: evaluation.Stage | None = None  # A fused forward pass that has had no backward pass.
        self.open_nodes = 0  # Those that a backward pass may still run.
        self.y: Tensor
        if recorded is not None:
            (self.y,) = recorded.forward(inputs, draws)
        else:
            self.y = self._forward()
        plan.pieces = plan.pieces or snapshots.pieces_for(inputs, plan.similar.needs.get((), 0))
        self._snapshot = snapshots.Snapshot(inputs, plan.pieces)
        self._repository_switches = evaluation.repository_switches(plan)
        learned.awaiting_backward[id(self)] = self

    def _forward(self) -> Tensor:
        plan = self._plan
        with evaluation.measuring(plan, ()):
            self._kept = evaluation.forward(
                plan, evaluation.leaves_for(plan, self._inputs), plan.mode(True, self._draws)
            )
        y, *others = tensors_in(self._kept.result)
        if others:
            raise Unusual(SEVERAL_RESULTS)
        if plan.needs_less_than(plan.least_need):
            raise Unusual("it needs a gradient, and is so small that it would take more memory than as written")
        if () not in plan.reached:
            plan.reached[()] = _reached(y, self._kept.leaves)
        plan.remember(self._kept.result, self._draws)
        self._version = y._version
        return y.detach()

    @contextlib.contextmanager
    def running_a_node(self) -> Iterator[None]:
        """After an interrupt or an error, autograd keeps the node, and the program may run it again."""
        closed = int(not _compat.retains_graph())
        self.open_nodes -= closed
        try:
            yield
        except BaseException:
            self.open_nodes += closed
            self._snapshot.take()
            raise

    def differentiate(self, of: _Derivative, wanted: tuple[int, ...], cotangent: Tensor) -> Gradients:
        plan, failure = self._plan, None
        path, cotangents = (*of.path, Level(wanted, evaluation.is_weight_switch_on(plan))), [*of.cotangents, cotangent]
        if self._is_allowed():
            try:
                gradients = self._accelerated(of, path, cotangents) if self._is_usual(path, cotangent) else None
            except Exception as error:
                failure = checks.after_failure(plan, error)
            else:
                if gradients is not None:
                    return gradients
                plan.pause()
        self._drop_forward_pass()
        self._snapshot.take()
        gradients = self._as_written(of.edges, path, cotangents)
        if failure:
            checks.distrust(plan, failure)
        return gradients

    def _is_allowed(self) -> bool:
        return not recognition.switched_off(is_training=True) and self._plan.function not in learned.distrusted

    def _is_usual(self, path: Path, cotangent: Tensor) -> bool:
        plan, level = self._plan, path[-1]
        can_keep_graph = plan.method.has_second_derivative and len(path) == len(level.wanted) == 1
        return not (
            (level.skips_weights and (plan.wants_weights(level) or not plan.ignores_weight_switch))
            or (torch.is_grad_enabled() and not can_keep_graph)
            or type(cotangent) is not Tensor
            or surroundings.obstacle([cotangent], True, plan.method.follows_autocast)
            or signatures.switches(plan.device) != plan.switches
            or self._snapshot.has_visible_change()
        )

    def _accelerated(self, of: _Derivative, path: Path, cotangents: list[Tensor]) -> Gradients | None:
        """None if the author's code must give them after all."""
        keeps_graph = torch.is_grad_enabled()
        with torch.no_grad():
            has_changed = self._snapshot.start_comparison()
            if self._is_short_of_memory(path):
                if has_changed():
                    return None
                self._snapshot.drop()
            gradients = self._replayed(path, cotangents) or self._fused(path, cotangents)
            if gradients is None or has_changed():
                return None
        gradients = [self._as_node(of, path, gradients[0], cotangents[0])] if keeps_graph else _apart(gradients)
        if self.open_nodes:
            self._snapshot.take()
        return gradients

    def _as_node(self, of: _Derivative, path: Path, gradient: Tensor | None, cotangent: Tensor) -> Tensor | None:
        if gradient is None:
            return None
        reached = self._reached_by(path, cotangent.requires_grad)
        derivative = _Derivative(self, path, [cotangent.detach().clone()], [*of.edges, _edge_to(cotangent)], reached)
        return derivative.as_node(gradient)

    def _is_short_of_memory(self, path: Path) -> bool:
        """Whether the weights' gradients must have the snapshot's room, to stay below the author's peak. Dropping it
        means waiting for the GPU first, so a large call keeps it."""
        is_large = self._plan.similar.needs.get((), 0) >= _LARGE_CALL * self._snapshot.size
        return self._plan.wants_weights(path[-1]) and (len(path) > 1 or not is_large)

    def _replayed(self, path: Path, cotangents: list[Tensor]) -> Gradients | None:
        if self._recorded is not None and self._recorded.can_give(path):
            with contextlib.suppress(slots.NoGraph):
                return self._recorded.derivative(self._inputs, path, cotangents, self._draws.again())
        return None

    def free_memory(self) -> None:
        """The backward pass will then begin with another forward pass."""
        self._drop_forward_pass()
        self._snapshot.move_to_host()

    def _drop_forward_pass(self) -> None:
        self._kept = None
        if self._recorded is not None:
            self._recorded.free_memory()

    def _fused(self, path: Path, cotangents: list[Tensor]) -> Gradients | None:
        plan = self._plan
        ours = functools.partial(evaluation.evaluate, plan)
        if not checks.allow(plan, self._inputs, checks.Route.FUSED, (path,), ours):
            return None
        kept = self._kept
        self._drop_forward_pass()
        if kept is not None and self._can_use(kept, path):
            gradients = evaluation.backward(plan, kept, path, cotangents)
        else:
            del kept
            if path not in plan.similar.needs:
                slots.make_room(plan.device)
            gradients = ours(self._inputs, path, cotangents, self._draws.again())
        if path not in plan.paths and len(plan.paths) < _MAX_PATHS:
            plan.paths.append(path)
        return gradients

    def _can_use(self, kept: evaluation.Stage, path: Path) -> bool:
        """The program's result shares its memory. A path's first computation starts afresh, to be measured."""
        is_edited = tensors_in(kept.result)[0]._version != self._version
        return len(path) == 1 and path in self._plan.similar.needs and not is_edited

    def _reached_by(self, path: Path, cotangent_needs_grad: bool) -> list[int]:
        """The inputs that a first derivative depends on. A second one, taken once, shows them."""
        plan, count = self._plan, len(self._inputs)
        if path not in plan.reached:
            second = (*path, Level((*plan.reached[()], count)))
            generator = torch.Generator(plan.device).manual_seed(0)
            cotangents = evaluation.made_up_cotangents(plan, self._inputs, second, generator)
            self._drop_forward_pass()
            self._snapshot.drop()
            slots.make_room(plan.device, Fate.RENEW)
            found = evaluation.evaluate(plan, self._inputs, second, cotangents, self._draws.again())
            plan.reached[path] = [index for index, gradient in zip(second[-1].wanted, found) if gradient is not None]
        return [index for index in plan.reached[path] if index < count or cotangent_needs_grad] or [*path[0].wanted]

    def _as_written(self, edges: list[Tensor], path: Path, cotangents: list[Tensor]) -> Gradients:
        plan, keeps_graph = self._plan, torch.is_grad_enabled()
        if self._is_allowed():
            slots.make_room(plan.device)

        def leaf(value: Tensor, edge: Tensor, requires_grad: bool) -> Tensor:
            if keeps_graph and edge.requires_grad and requires_grad:
                attached: Tensor = _Attach.apply(edge, [value])
                return attached
            return value.requires_grad_(requires_grad)

        leaves = list(map(leaf, self._snapshot.old_values(), edges, plan.requires_grad))
        earlier = [leaf(value.clone(), edge, True) for value, edge in zip(cotangents[:-1], edges[len(leaves) :])]
        with evaluation.switches_set(plan, self._repository_switches):
            made = evaluation.forward(plan, leaves, plan.mode(False, self._draws.again()))
        repeat_changes = functools.partial(self._snapshot.repeat_changes, leaves)
        return evaluation.backward(plan, made, path, [*earlier, cotangents[-1]], repeat_changes)


def call(plan: Plan, inputs: list[Tensor], draws: Draws, recorded: Recorded | None) -> Any:
    visit = Visit(plan, inputs, draws, recorded)
    y, reached = visit.y, plan.reached[()]
    del visit.y  # It is about to lead to the visit.
    if reached:
        edges = [_edge_to(tensor) if tensor.requires_grad else tensor for tensor in inputs]
        y = _Derivative(visit, (), [], edges, reached).as_node(y)
    return refilled(plan.result, [y])
