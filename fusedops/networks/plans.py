"""Decides, once for each signature, whether a call is plain enough to accelerate, and keeps what is learned of it.

Anything unusual runs as written. Losing speed in a rare program is a fair price, and a wrong number never is.
"""

from __future__ import annotations

import copy
import inspect
from typing import Any, Iterator, NamedTuple, Sequence, Tuple

import torch
from torch import Tensor, nn

from fusedops import _compat
from fusedops.graphs.nested import mapped, refilled, tensors_in
from fusedops.graphs.slots import Role
from fusedops.networks import callees, flow, modes, recognition, signatures, snapshots, table
from fusedops.networks.draws import Draw, Draws
from fusedops.networks.methods import AsWritten, Method, Shape, Unshaped
from fusedops.networks.signatures import Opaque, Signature
from fusedops.networks.twins import Layout, Twin
from fusedops.ops import modulated_conv2d
from fusedops.ops.training.convolution import Rules

_MAX_PLANS = 256
_FIRST_PAUSE = 8


class Level(NamedTuple):
    """One backward pass. The inputs of a later one are the call's, and then the earlier one's incoming gradient."""

    wanted: tuple[int, ...]  # The inputs whose gradients it returns.
    skips_weights: bool = False  # The repository's `no_weight_gradients` is in force.


# From a call to one of its derivatives. Each level but the last wants one input. It is empty for the call itself.
Path = Tuple[Level, ...]


class Unusual(Exception):
    """The reason why calls with a signature run as written."""


class Similar:
    """What calls share whose signatures differ only in their numbers, as when a slider moves."""

    def __init__(self) -> None:
        self.needs: dict[Path, int] = {}  # The bytes that each takes, fused.
        self.checks: dict[Any, Any] = {}  # For checks.py.


def _has_shape(tensor: Tensor, shape: Shape, sizes: dict[str, Any]) -> bool:
    if isinstance(shape, Unshaped):
        return shape is Unshaped.ANY or not tensor.requires_grad
    if tensor.dim() != len(shape):
        return False
    wanted = [
        size if isinstance(size, int) else sizes.setdefault(size, found) for size, found in zip(shape, tensor.shape)
    ]
    return wanted == list(tensor.shape)


def _check_attributes(kind: type, method: Method, read: frozenset[str], attributes: dict[str, Any]) -> None:
    sizes = {name: value for name, value in attributes.items() if type(value) is int}
    for name, value in attributes.items():
        shape = None if method.tensors is None else method.tensors.get(name)
        if not isinstance(value, Tensor):
            is_usual = value is None or (shape is None and not (name in read and _is_opaque(value)))
        elif shape is not None:
            is_usual = value.dtype is torch.float32 and flow.is_contiguous(value) and _has_shape(value, shape, sizes)
        else:
            is_usual = method.tensors is None or name not in read
        if not is_usual:
            raise Unusual(f"{kind.__name__}.{name} has an unusual type, shape or memory layout")


def _is_opaque(value: Any) -> bool:
    return isinstance(signatures.frozen(value), Opaque)


def _layout(module: nn.Module, forward: Any) -> Layout:
    kind, state = type(module), vars(module)
    form, function = signatures.form_of_method(forward, kind), recognition.unwrapped(forward)
    if form is None:
        raise Unusual(signatures.UNKNOWN_LAYER)
    public = {name: state[name] for name in signatures.public_among(tuple(state))}
    absent = dict.fromkeys(name for name, child in state["_modules"].items() if child is None)
    attributes = {**public, **state["_parameters"], **state["_buffers"], **absent}
    method = table.method_of(form)
    _check_attributes(kind, method, callees.attributes_read(function.__code__), attributes)
    tensors = [name for name, value in attributes.items() if isinstance(value, Tensor)]
    settings = {name: copy.deepcopy(value) for name, value in attributes.items() if not _is_opaque(value)}
    children = {
        name: _layout(child, type(child).forward) for name, child in state["_modules"].items() if child is not None
    }
    return Layout(form, method, function, settings, tensors, children)


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple, dict):
        for item in value.values() if type(value) is dict else value:
            yield from _leaves(item)
    else:
        yield value


def _by_name(function: Any, arguments: Sequence[Any], options: dict[str, Any]) -> dict[str, Any]:
    try:
        return {**inspect.signature(function).bind(*arguments, **options).arguments, **options}
    except TypeError:
        raise Unusual("its arguments do not fit") from None


class Plan:
    """It holds none of the program's tensors or modules."""

    def __init__(
        self, function: Any, module: nn.Module | None, given: Any, signature: Signature, inputs: list[Tensor]
    ) -> None:
        self.function, self.method = function, table.method_of(recognition.form_of(function))
        self.callees, self.device = signature.structure[0], inputs[0].device
        self.switches = signatures.switches(self.device)
        self.count = len(tensors_in(given))  # The inputs begin with this many arguments.
        self.requires_grad = tuple(tensor.requires_grad and torch.is_grad_enabled() for tensor in inputs)
        self.needs_grad = any(self.requires_grad)
        # Autograd gets the whole call as one node. Otherwise it follows what `Method.finish` does.
        self.is_one_node = self.needs_grad and self.method.finish is None
        self._check_inputs(given, inputs)
        self.layout = None if module is None else _layout(module, function)
        self._given = copy.deepcopy(mapped(given, lambda _: _TENSOR), {id(_TENSOR): _TENSOR})
        self.similar = _similar(signature)

        self.averages: list[int] = []  # The inputs that a call may update.
        self.use_3xtf32 = self.ignores_weight_switch = False
        if self.layout is not None:
            self._read_network(self.layout, given, inputs)
        self.role = self._role(inputs[: self.count])

        self.pieces = snapshots.pieces_for(inputs) if self.is_one_node else []

        # The rest is learned from calls.
        self.obstacle: str | None = None
        self.draws: list[Draw] | None = None
        self.result: Any = None  # With empty tensors in place of its own.
        self.result_like: tuple[torch.Size, torch.dtype] | None = None  # Of its first tensor.
        self.paths: list[Path] = []  # The derivatives that the program has taken.
        self.reached: dict[Any, list[int]] = {}  # The inputs on which the result, or a derivative, depends.
        self._pause, self._calls_to_skip = _FIRST_PAUSE, 0

    def _check_inputs(self, given: Any, inputs: list[Tensor]) -> None:
        kinds = {(type(tensor) in (Tensor, nn.Parameter), tensor.device, tensor.layout) for tensor in inputs}
        if kinds != {(True, self.device, torch.strided)}:
            raise Unusual("its tensors are not plain ones on one device")
        if any(_is_opaque(value) for value in _leaves(given) if not isinstance(value, Tensor)):
            raise Unusual("one of its arguments is not a tensor, a number or a string")
        if torch.get_default_dtype() is not torch.float32:
            raise Unusual("the default dtype is not float32")
        if self.needs_grad and not (self.method.is_chain or self.method.finish):
            raise Unusual(NOT_A_WHOLE_NETWORK)

    def _read_network(self, layout: Layout, given: Any, inputs: list[Tensor]) -> None:
        twin = Twin(layout, iter(inputs[self.count :]))
        arguments = _by_name(self.function, (twin, *given[0]), given[1])
        obstacle = self.method.obstacle(twin, arguments)
        if obstacle:
            raise Unusual(obstacle)
        updated = self.method.averages(arguments)
        self.averages = [i for i, name in enumerate(layout.tensor_names(), self.count) if name in updated]
        self.ignores_weight_switch = self.method.ignores_weight_switch(twin, arguments)
        if not self.method.is_chain:
            return
        is_mixed = any(child.settings.get("use_fp16") for child in layout.children.values())
        is_mixed = is_mixed and not arguments.get("force_fp32")
        is_tf32_forbidden = not modulated_conv2d.tf32_switches()[0] and modes.training_obstacle() is None
        self.use_3xtf32 = is_mixed and is_tf32_forbidden and modulated_conv2d.is_3xtf32_quicker(self.device)
        if self.needs_grad and self.averages:
            raise Unusual("it needs a gradient and updates a moving average")
        # With nothing fused, the copy of its inputs would take it past the author's peak of memory.
        dtype = torch.float16 if is_mixed else torch.float32
        if self.needs_grad and not modulated_conv2d.has_tensor_cores(self.device, dtype):
            raise Unusual(flow.NO_TENSOR_CORES)

    def _role(self, arguments: list[Tensor]) -> Role | None:
        """None if a graph could not repeat the call. Python may read a tensor of one element as a number, and a graph's
        own copy of an image is contiguous."""
        loses_layout = any(t.dim() > 3 and not flow.is_contiguous(t) for t in arguments)
        may_be_number = any(t.numel() == 1 for t in arguments)
        if self.method.finish is None and (may_be_number or (loses_layout and not self.method.ignores_layout)):
            return None
        is_trained = any(self.requires_grad[self.count :])
        return Role.MAIN if self.method.role is Role.FROZEN_DISCRIMINATOR and is_trained else self.method.role

    def wants_weights(self, level: Level) -> bool:
        return any(self.count <= index < len(self.requires_grad) for index in level.wanted)

    def mode(self, is_fused: bool, draws: Draws) -> modes.Mode:
        return modes.Mode(is_fused, draws, self.needs_grad, Rules(self.use_3xtf32))

    def begin(self, inputs: Sequence[Tensor], mode: modes.Mode) -> Any:
        """The part of the call that a graph can replay."""
        arguments, options = refilled(self._given, inputs)
        with modes.within(mode):
            if self.layout is None:
                return step_or_function(self.function, arguments, options)
            return Twin(self.layout, iter(inputs[self.count :]))(*arguments, **options)

    def end(self, begun: Any, inputs: Sequence[Tensor]) -> Any:
        return begun if self.method.finish is None else self.method.finish(begun, inputs[0])

    def run(self, inputs: Sequence[Tensor], mode: modes.Mode) -> Any:
        begun = self.begin(inputs, mode)
        return self.end(begun, inputs) if mode.is_fused else begun

    def remember(self, result: Any, draws: Draws) -> None:
        tensors = tensors_in(result)
        self.draws, self.result = draws.kinds, mapped(result, lambda _: _TENSOR)
        self.result_like = (tensors[0].shape, tensors[0].dtype) if tensors else None

    def copy_averages(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [inputs[index].detach().clone() for index in self.averages]

    def restore_averages(self, inputs: Sequence[Tensor], copies: Sequence[Tensor]) -> None:
        for index, old in zip(self.averages, copies):
            with _compat.writing_to(inputs[index]):
                inputs[index].data.copy_(old)

    def pause(self) -> None:
        """After a call that had to be computed again as written, which is slower than running it so from the start."""
        self._calls_to_skip, self._pause = self._pause, 2 * self._pause

    def is_paused(self) -> bool:
        """Counts a call."""
        self._calls_to_skip = max(self._calls_to_skip - 1, -1)
        return self._calls_to_skip >= 0


NOT_A_WHOLE_NETWORK = "it needs a gradient, and is not a whole synthesis network, generator or discriminator"
_TENSOR = torch.empty(0, device="cpu")  # Marks the place of one.
_plans: dict[Signature, Plan | str] = {}
_similars: dict[Any, Similar] = {}


def step_or_function(function: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    """For a known function that is not a method, within a call that has a mode."""
    step = table.method_of(recognition.form_of(function)).step
    result = step(*arguments, **options) if step and modes.current().is_fused else flow.OTHER_ARGUMENTS
    return function(*arguments, **options) if isinstance(result, AsWritten) else flow.finish(result)


def _blurred(number: Any) -> Any:
    """Code often takes another branch for 0 or 1."""
    if isinstance(number, tuple):
        return tuple(map(_blurred, number))
    is_kept = number is None or isinstance(number, (str, bytes, type)) or number in (0, 1)
    return number if is_kept else ...


def _keep(table: dict[Any, Any], key: Any, value: Any) -> Any:
    if key not in table and len(table) >= _MAX_PLANS:
        table.pop(next(iter(table)), None)
    return table.setdefault(key, value)


def _similar(signature: Signature) -> Similar:
    found: Similar = _keep(_similars, (signature.structure, _blurred(signature.numbers)), Similar())
    return found


def _for_call(function: Any, module: nn.Module | None, given: Any) -> tuple[Plan, list[Tensor]] | str:
    found = signatures.of_call(function, module, given)
    if isinstance(found, str):
        return found
    signature, inputs = found
    plan = _plans.get(signature)
    if plan is None:
        try:
            plan = Plan(function, module, given, signature, inputs)
        except Unusual as reason:
            plan = str(reason)
        _keep(_plans, signature, plan)
    return plan if isinstance(plan, str) else (plan, inputs)


def for_call(function: Any, module: nn.Module | None, given: Any) -> tuple[Plan, list[Tensor]] | str:
    """The plan and the call's inputs, or the reason why it runs as written."""
    try:
        return _for_call(function, module, given)
    except Exception as error:  # Such as for a sparse tensor, a lazy parameter or a scripted layer.
        return f"it cannot be examined ({error!r:.200})"
