"""Replays a call that needs a gradient, and its derivatives, as CUDA graphs.

Autograd gets the whole call as one node, a function of its arguments and the network's state. The first calls run
without that, and show which derivatives the program takes. The forward pass is then captured together with the first
of them, which reads what the forward pass has left in the pool. If another replay has come between the two, the forward
pass is replayed again, with the same random numbers. Any other derivative is computed from the node's inputs alone: by
a graph if the first calls had it, and otherwise op by op. So no order of calls can give a wrong gradient.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import weakref
from typing import Any, Callable, Iterator, NamedTuple, Sequence, Tuple

import torch
from torch import Tensor, nn

from fusedops import _compat
from fusedops.networks import capture, graphs, modes, recognition, signatures
from fusedops.networks.graphs import Role
from fusedops.networks.signatures import mapped, tensors_in
from fusedops.ops.routes import needs_gradient, tensors_among
from fusedops.ops.training.gradients import Tensors, by_autograd, node

_MAX_CALLS = 32  # That are remembered for each network.


class _Derivative(NamedTuple):
    """Of a function. It is itself a function, of those inputs and of a gradient for each of those results."""

    wanted: tuple[bool, ...]  # For each input.
    given: tuple[bool, ...]  # For each result, whether it has a gradient.
    skips_weights: bool  # The repository's `no_weight_gradients` is in force.


_Path = Tuple[_Derivative, ...]  # From the call to one of its derivatives. It is empty for the call itself.


def _replica(module: nn.Module, tensors: Iterator[Any]) -> nn.Module:
    """The same classes and settings with other tensors, which come in the order of `Signature.state`."""
    twin = object.__new__(type(module))
    state = vars(twin)
    state.update({name: value.copy() if isinstance(value, dict) else value for name, value in vars(module).items()})
    for table in (state["_parameters"], state["_buffers"]):
        table.update({name: next(tensors) for name, tensor in table.items() if tensor is not None})
    children = state["_modules"]
    children.update({name: _replica(child, tensors) for name, child in children.items() if child is not None})
    return twin


class _Call:
    """What the calls with one signature share. It holds none of their tensors."""

    def __init__(self, network: nn.Module, run: Callable[..., Any], given: Any, wanted: tuple[bool, ...]) -> None:
        # The node cannot follow a call that returns several tensors, whose inputs change before its backward pass, or
        # whose network has tensors outside its state.
        self.is_regular = not any(Tensor in map(type, vars(module).values()) for module in network.modules())
        self.skeleton = _replica(network, itertools.repeat(True)) if self.is_regular else nn.Module()
        self.run, self.mode = run, modes.current()
        self.given, self.wanted = mapped(given, lambda _: torch.empty(0)), wanted
        self.count = len(tensors_in(given))  # The inputs begin with this many arguments.
        self.form: Any = None  # The result, with an empty tensor in place of its only one.
        self.like: dict[str, Any] = {}  # Describes that tensor.
        self.paths: dict[_Path, None] = {}  # In the order in which they have been seen.
        self.kept = 0  # Bytes that the first forward pass has left for its backward pass.

    def _forward(self, *inputs: Any) -> Tensors:
        tensors = iter(inputs)
        arguments, options = mapped(self.given, lambda _: next(tensors))
        network = _replica(self.skeleton, tensors)
        recognition.include(network)
        with modes.within(self.mode):
            return tuple(tensors_in(self.run(network, *arguments, **options)))

    def evaluate(self, path: _Path, *inputs: Tensor | None) -> Tensors:
        if not path:
            return self._forward(*inputs)
        *earlier, (wanted, given, skips_weights) = path
        if earlier:  # Only those results of the earlier derivative count that have a gradient.
            used = tuple(map(min, earlier[-1].wanted, given))
            skips = earlier[-1].skips_weights or (len(earlier) == 1 and not any(used[self.count :]))
            earlier[-1] = earlier[-1]._replace(wanted=used, skips_weights=skips)
        function = functools.partial(self.evaluate, tuple(earlier))
        with self.mode.rules.skipping_weights(skips_weights):
            return by_autograd(function, inputs[: len(wanted)], wanted, inputs[len(wanted) :])

    def watch(self, result: Any, inputs: Sequence[Tensor]) -> None:
        """Learn from the backward passes of a result that was computed op by op."""
        y, *others = tensors_in(result)
        self.form, versions = mapped(result, lambda _: torch.empty(0)), [tensor._version for tensor in inputs]
        self.is_regular &= not others and y.grad_fn is not None
        if not self.is_regular or y.grad_fn is None:
            return
        index, self.like = y.output_nr, {"size": y.shape, "dtype": y.dtype, "device": y.device}

        def note(gradients: Tensors) -> None:
            self.is_regular &= versions == [tensor._version for tensor in inputs]
            first, dy = _Derivative(self.wanted, (True,), self.mode.rules.skips_weights()), gradients[index]
            self.paths[first,] = None
            if dy is not None and torch.is_grad_enabled():  # As for R1 and path length, which penalise the arguments'.
                given = tuple(is_wanted and i < self.count for i, is_wanted in enumerate(self.wanted))
                self.paths[first, _Derivative((*self.wanted, dy.requires_grad), given, False)] = None

        y.grad_fn.register_prehook(note)

    def bodies(self, path: _Path, inputs: Sequence[Tensor]) -> list[graphs.Body]:
        kept: list[Any] = []

        def own_inputs() -> list[Any]:
            return [*map(torch.empty_like, inputs[: self.count]), *inputs[self.count :]]

        def forward() -> tuple[list[Tensor], Tensors]:
            leaves = [t.detach().requires_grad_(is_wanted) for t, is_wanted in zip(own_inputs(), self.wanted)]
            with torch.enable_grad():
                kept.extend([leaves, self._forward(*leaves)])
            return leaves[: self.count], kept[1]

        def backward() -> tuple[list[Tensor], Tensors]:
            (leaves, results), dy = kept, torch.empty(**self.like)
            with self.mode.rules.skipping_weights(path[0].skips_weights):
                wanted = [t for t in leaves if t.requires_grad]
                found = iter(torch.autograd.grad(results, wanted, dy, allow_unused=True))
            return [dy], tuple(next(found) if t.requires_grad else None for t in leaves)

        def second() -> tuple[list[Tensor], Tensors]:
            own, dy = own_inputs(), torch.empty(**self.like)
            gradients = [dy, *(torch.empty_like(t) if has else None for t, has in zip(own, path[1].given))]
            return [*own[: self.count], *tensors_among(gradients)], self.evaluate(path, *own, *gradients)

        return [forward, backward] if len(path) == 1 else [second]


class _Visit:
    """One call that goes through the graphs."""

    def __init__(self, network: nn.Module, key: Any, call: _Call, device: torch.device) -> None:
        self.network, self.key, self.call = network, key, call
        self.generator = torch.cuda.default_generators[device.index]
        self.seed, self.token = self.generator.get_state(), object()

    @contextlib.contextmanager
    def _drawing_again(self) -> Iterator[None]:
        now = self.generator.get_state()
        self.generator.set_state(self.seed)
        try:
            yield
        finally:
            self.generator.set_state(now)

    def forward(self, recording: graphs.Recording, *inputs: Tensor) -> Tensors:
        results: Tensors = graphs.replay(recording, inputs[: self.call.count])
        recording.pool.keeps = self.token, id(recording)
        return results

    def _derive(self, path: _Path, *inputs: Any) -> Tensors:
        arguments, gradients = inputs[: self.call.count], tensors_among(inputs[len(self.call.wanted) :])
        are_plain = all(map(_compat.has_storage, gradients)) and not _compat.is_watched()
        with graphs.lock:
            may_replay = are_plain and graphs.can_replay_on(arguments[0])
            recording = graphs.find(self.network, (self.key, path)) if may_replay else None
            if recording is not None and len(path) == 1:
                if recording.pool.keeps != (self.token, id(recording)):
                    with self._drawing_again():
                        self.forward(recording, *arguments)
                return tuple(graphs.replay(recording, gradients, 1))
            if recording is not None:
                with self._drawing_again():
                    return tuple(graphs.replay(recording, [*arguments, *gradients]))
        with self._drawing_again():
            return self.call.evaluate(path, *inputs)

    def gradient(self, path: _Path, inputs: Any, wanted: Sequence[bool], gradients: Tensors) -> Tensors:
        if len(path) == 1:  # The graph of a second derivative takes a gradient for each argument that wants one.
            lacking = [dy is None and wanted[i] and i < self.call.count for i, dy in enumerate(gradients)]
            gradients = tuple(torch.zeros_like(t) if lacks else dy for t, dy, lacks in zip(inputs, gradients, lacking))
        given = tuple(t is not None for t in gradients)
        path = (*path, _Derivative(tuple(wanted), given, self.call.mode.rules.skips_weights()))
        compute, both = functools.partial(self._derive, path), (*inputs, *gradients)
        return node(compute, functools.partial(self.gradient, path), *both) if needs_gradient(both) else compute(*both)


_calls: weakref.WeakKeyDictionary[nn.Module, dict[Any, _Call]] = weakref.WeakKeyDictionary()


def _capture(network: nn.Module, role: Role, key: Any, call: _Call, inputs: Sequence[Tensor]) -> str | None:
    if not call.is_regular:
        return "it has several results, has a tensor as a plain attribute, or is changed before its backward pass"
    for path in sorted(call.paths, key=len, reverse=True):  # The largest first, since it may replace the pool.
        bodies = functools.partial(call.bodies, path, inputs)
        is_there = graphs.find(network, (key, path))
        failure = None if is_there else graphs.keep(network, (key, path), role, bodies, call.kept)
        if failure:
            return failure
    return None


def call(network: nn.Module, role: Role, run: Callable[..., Any], given: tuple[Any, dict[str, Any]]) -> Any:
    """As `graphs.call`, where a gradient is needed and `run` changes nothing in the network."""
    tensors = tensors_in(given)
    is_wanted = graphs.can_replay_on(tensors[0]) and not _compat.has_saved_tensor_hooks()
    signature = signatures.of_call(network, given, tensors) if is_wanted else None
    if signature is None:
        return run(network, *given[0], **given[1])
    inputs = [*tensors, *signature.state]
    if any(map(Tensor.is_inference, inputs)):  # Autograd cannot keep such a tensor.
        return run(network, *given[0], **given[1])
    key = signature.key, tuple([tensor.requires_grad for tensor in inputs])
    with graphs.lock:
        calls = _calls.setdefault(network, {})
        if key not in calls and len(calls) >= _MAX_CALLS:
            calls.clear()
        known = calls.get(key) or calls.setdefault(key, _Call(network, run, given, key[1]))

        def first_of_all() -> graphs.Recording | None:
            found = [graphs.find(network, (key, path)) for path in known.paths]
            return found[0] if found and all(found) else None

        recording = first_of_all()
        if recording is None:
            is_ready = bool(known.paths) or not known.is_regular
            capture_it = functools.partial(_capture, network, role, key, known, inputs)
            graphs.count_call(network, key, role, capture_it, is_ready, True)
            recording = first_of_all()
        if recording is not None:
            visit = _Visit(network, key, known, tensors[0].device)
            (y,) = node(functools.partial(visit.forward, recording), functools.partial(visit.gradient, ()), *inputs)
            return mapped(known.form, lambda _: y)
    before = None if known.form is not None else capture.allocated()
    result = run(network, *given[0], **given[1])
    if before is not None:
        known.kept = capture.allocated() - before
    known.watch(result, inputs)
    return result
