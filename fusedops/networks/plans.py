"""Decides, once for each signature, whether a call is plain enough to accelerate, and keeps what is learned of it.

Anything unusual runs as written. Losing speed in a rare program is a fair price, and a wrong number never is.
"""

from __future__ import annotations

import collections
import copy
import inspect
from types import FunctionType
from typing import TYPE_CHECKING, Any, Hashable, Iterator, NamedTuple, Sequence, Tuple

import torch
from torch import Tensor, nn

from fusedops import _compat
from fusedops.graphs.keys import is_opaque
from fusedops.graphs.nested import bytes_of, mapped, refilled, tensors_in
from fusedops.networks import definitions, echoes, modes, recognition, signatures, steps
from fusedops.networks.blueprints import blueprint_of
from fusedops.networks.draws import Draw, Draws
from fusedops.networks.methods import Arguments, Pool
from fusedops.networks.schedules import Schedule
from fusedops.networks.signatures import Given, Signature
from fusedops.networks.state import keep, learned
from fusedops.networks.steps import AsWritten, Unusual
from fusedops.networks.twins import Blueprint, Twin
from fusedops.ops import modulated_conv2d
from fusedops.ops.training.convolution import Rules

if TYPE_CHECKING:
    from fusedops.ops.tapes import Tape

NOT_A_WHOLE_NETWORK = "it needs a gradient, and is not a whole network"
SEVERAL_RESULTS = "it needs a gradient and has several results"
_FIRST_PAUSE = 8
_TENSOR = torch.empty(0, device="cpu")  # Marks the place of one.


class Level(NamedTuple):
    """One backward pass. The inputs of a later one are the call's, and then the earlier one's incoming gradient."""

    wanted: tuple[int, ...]  # The inputs whose gradients it returns.
    skips_weights: bool = False  # The repository's WeightSwitch is on.


# From a call to one of its derivatives. Each level but the last wants one input. It is empty for the call itself.
Path = Tuple[Level, ...]


class Similar:
    """What calls share whose signatures differ only in their numbers, as when a slider moves."""

    def __init__(self) -> None:
        self.needs: dict[Path, int] = {}  # The bytes that each takes, fused.
        # Of the checks, by route and paths.
        self.schedules: dict[Hashable, Schedule] = collections.defaultdict(Schedule)


def _leaves(value: Any) -> Iterator[object]:
    if type(value) in (list, tuple, dict):
        for item in value.values() if type(value) is dict else value:
            yield from _leaves(item)
    else:
        yield value


def _by_name(function: FunctionType, arguments: Sequence[Any], options: dict[str, Any]) -> Arguments:
    try:
        return {**inspect.signature(function).bind(*arguments, **options).arguments, **options}
    except TypeError:
        raise Unusual("its arguments do not fit") from None


class Plan:
    """It holds none of the program's tensors or modules."""

    def __init__(
        self, function: FunctionType, module: nn.Module | None, given: Given, signature: Signature, inputs: list[Tensor]
    ) -> None:
        method = definitions.method_of(function)
        assert method is not None
        self.function, self.method = function, method
        self.callees, self.device = signature.callees, inputs[0].device
        self.switches = signatures.switches(self.device)
        self.autocast = _compat.autocast_dtype(self.device)
        self.strides = [tensor.stride() for tensor in inputs]
        self.count = len(tensors_in(given))  # The inputs begin with this many arguments.
        self.requires_grad = tuple(tensor.requires_grad and torch.is_grad_enabled() for tensor in inputs)
        self.needs_grad = any(self.requires_grad)
        # Autograd gets the whole call as one node. Otherwise it follows what `Method.finish` does.
        self.is_one_node = self.needs_grad and self.method.finish is None
        self._check_inputs(given, inputs)
        self.blueprint = None if module is None else blueprint_of(module, function)
        self._given = copy.deepcopy(mapped(given, lambda _: _TENSOR), {id(_TENSOR): _TENSOR})
        self.similar = _similar(signature)

        self.averages: list[int] = []  # The inputs that a call may update.
        self.splits_float32 = self.ignores_weight_switch = False
        self.least_need = 0.0  # In bytes.
        if self.blueprint is not None:
            self._read_network(self.blueprint, given, inputs)
        self.pool = self._pool(inputs[: self.count])

        # The rest is learned from calls.
        self.obstacle: str | None = None
        # A trial takes as long as a few calls. Where only a number is new, as under a slider, it must first repeat.
        self.calls_before_trial = (_FIRST_PAUSE if self.similar.needs else 1) if method.is_fork else 0
        self.draws: list[Draw] | None = None
        self.result: Any = None  # With empty tensors in place of its own.
        self.result_like: tuple[torch.Size, torch.dtype] | None = None  # Of its first tensor.
        self.paths: list[Path] = []  # The derivatives that the program has taken.
        self.reached: dict[Path, list[int]] = {}  # The inputs on which the result, or a derivative, depends.
        self.pieces: list[list[int]] = []  # Those of a snapshot.
        self.fused_calls = 0
        self.tape: Tape | None = None
        self.why_no_tape: str | None = None
        self.is_replayed = False  # The latest call was.
        self.why_no_graph = (
            "it has not been repeated often enough" if self.pool else "a graph cannot take its arguments"
        )
        self._verdicts: dict[FunctionType, str | None] = {}
        self._pause, self._calls_to_skip = _FIRST_PAUSE, 0

    def _check_inputs(self, given: Given, inputs: list[Tensor]) -> None:
        kinds = {(type(tensor) in (Tensor, nn.Parameter), tensor.device, tensor.layout) for tensor in inputs}
        if kinds != {(True, self.device, torch.strided)}:
            raise Unusual("its tensors are not plain ones on one device")
        if any(is_opaque(value) for value in _leaves(given) if not isinstance(value, Tensor)):
            raise Unusual("one of its arguments is not a tensor, a number or a string")
        if torch.get_default_dtype() is not torch.float32:
            raise Unusual("the default dtype is not float32")
        if self.needs_grad and not (self.method.is_chain or self.method.finish):
            raise Unusual(NOT_A_WHOLE_NETWORK)

    def _read_network(self, blueprint: Blueprint, given: Given, inputs: list[Tensor]) -> None:
        method, twin = self.method, Twin(blueprint, iter(inputs[self.count :]))
        arguments = _by_name(self.function, (twin, *given[0]), given[1])
        # A network passes its options on to its layers.
        extra = next(filter(None, (variant.extra_in_use(arguments) for variant in blueprint.variants())), None)
        obstacle = f"it is given `{extra}`, which no known version has" if extra else method.obstacle(twin, arguments)
        if obstacle:
            raise Unusual(obstacle)
        has_casts = any(variant.needs_float32 for variant in blueprint.variants())
        if has_casts and any(tensor.dtype is not torch.float32 for tensor in inputs):
            raise Unusual("it has a cast that no known version has, and a tensor that is not float32")
        updated = method.averages(arguments)
        self.averages = [i for i, name in enumerate(blueprint.tensor_names(), self.count) if name in updated]
        if method.weight_switch is not None:
            self.ignores_weight_switch = method.weight_switch.is_harmless(twin, arguments)
        if not method.is_chain:
            return
        self.least_need = method.least_need(twin, any(self.requires_grad[self.count :])) * bytes_of(inputs)
        is_mixed = method.uses_float16(twin, arguments)
        if is_mixed and not modulated_conv2d.tf32_switches()[0] and not recognition.switched_off(is_training=True):
            self.splits_float32 = modulated_conv2d.is_splitting_quicker(self.device)
        if self.needs_grad and self.averages:
            raise Unusual("it needs a gradient and updates a moving average")
        # With nothing fused, the copy of its inputs would take it past the author's peak of memory.
        dtype = torch.float16 if is_mixed else torch.float32
        if self.needs_grad and not modulated_conv2d.has_tensor_cores(self.device, dtype):
            raise Unusual(steps.NO_TENSOR_CORES.reason)

    def _pool(self, arguments: list[Tensor]) -> Pool | None:
        """None if a graph could not repeat the call. Python may read a tensor of one element as a number, and a graph's
        own copy of an image is contiguous."""
        loses_layout = any(t.dim() > 3 and not steps.is_contiguous(t) for t in arguments)
        may_be_number = not self.method.reads_no_value and any(t.numel() == 1 for t in arguments)
        if self.method.finish is None and (may_be_number or (loses_layout and not self.method.ignores_layout)):
            return None
        is_trained = any(self.requires_grad[self.count :])
        return Pool.MAIN if self.method.pool is Pool.FROZEN_DISCRIMINATOR and is_trained else self.method.pool

    @property
    def declined(self) -> dict[FunctionType, str]:
        """The methods within it whose steps have left them as written, and why."""
        return {function: reason for function, reason in self._verdicts.items() if reason}

    @property
    def has_fused_step(self) -> bool:
        return not self._verdicts or None in self._verdicts.values()

    def unchain(self) -> None:
        """For a fork that keeps its layers' results, or uses one twice. Each layer then finishes its own."""
        assert self.blueprint is not None
        self.blueprint = self.blueprint._replace(method=self.blueprint.method._replace(is_chain=False))
        self.pool, self.why_no_graph = None, "it keeps its layers' results, and a graph would hold each of them twice"

    def needs_less_than(self, size: float) -> bool:
        """In bytes, for its fused forward pass. False where torch's allocator keeps no count."""
        return 0 < self.similar.needs.get((), 0) < size

    def wants_weights(self, level: Level) -> bool:
        return any(self.count <= index < len(self.requires_grad) for index in level.wanted)

    def mode(self, is_fused: bool, draws: Draws) -> modes.Mode:
        return modes.Mode(is_fused, draws, self._verdicts, self.needs_grad, Rules(self.splits_float32), self.autocast)

    def begin(self, inputs: Sequence[Tensor], mode: modes.Mode) -> Any:
        """The part of the call that a graph can replay."""
        given = inputs[: self.count]
        if self.method.is_fork and not self.needs_grad:  # One tensor may be two arguments in this call alone.
            given = [tensor.detach() for tensor in given]
        arguments, options = refilled(self._given, given)
        with modes.within(mode), _compat.autocast_to(mode.autocast, inputs[0]):
            if self.blueprint is None:
                return step_or_function(self.function, arguments, options)
            result = Twin(self.blueprint, iter(inputs[self.count :]))(*arguments, **options)
        return echoes.taken_out(result, given) if self.method.is_fork else result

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
        if not self._calls_to_skip:
            return False
        self._calls_to_skip -= 1
        return True


def step_or_function(function: FunctionType, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    """For a known function that is not a method, within a call that has a mode."""
    method = definitions.method_of(function)
    if method is not None and method.step is not None and modes.current().is_fused:
        result = method.step(*arguments, **options)
        if not isinstance(result, AsWritten):
            return steps.finish(result)
    return function(*arguments, **options)


def _blurred(number: Hashable) -> Hashable:
    """Code often takes another branch for 0 or 1."""
    if isinstance(number, tuple):
        return tuple(map(_blurred, number))
    is_kept = number is None or isinstance(number, (str, bytes, type)) or number in (0, 1)
    return number if is_kept else ...


def _similar(signature: Signature) -> Similar:
    key = signature.callees, signature.structure, _blurred(signature.numbers)
    return learned.similars.get(key) or keep(learned.similars, key, Similar())


def _for_call(function: FunctionType, module: nn.Module | None, given: Given) -> tuple[Plan, list[Tensor]] | AsWritten:
    found = signatures.of_call(function, module, given)
    if isinstance(found, AsWritten):
        return found
    signature, inputs = found
    plan = learned.plans.get(signature)
    if plan is None:
        try:
            plan = Plan(function, module, given, signature, inputs)
        except Unusual as reason:
            plan = AsWritten(str(reason))
        keep(learned.plans, signature, plan)
    return plan if isinstance(plan, AsWritten) else (plan, inputs)


def for_call(function: FunctionType, module: nn.Module | None, given: Given) -> tuple[Plan, list[Tensor]] | AsWritten:
    """The plan and the call's inputs."""
    try:
        return _for_call(function, module, given)
    except Exception as error:  # Such as for a sparse tensor, a lazy parameter or a scripted layer.
        return AsWritten(f"it cannot be examined ({error!r:.200})")
