"""Replays a network's call as a CUDA graph, once the same call has come a few times.

A graph reads the weights where they lie, and transforms them on every replay, so edits in place need no new graph.
Anything else that a call depends on is in its signature. Graphs share a few pools of memory, so replays take turns, and
each result is copied out before the next.
"""

from __future__ import annotations

import enum
import threading
import weakref
from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from fusedops import _compat, _settings
from fusedops.networks import capture, log, signatures
from fusedops.networks.signatures import mapped, tensors_in

MAX_GRAPHS = 32  # On each device.
MEMORY_SHARE = 0.1  # Of the device's memory, for all its graphs together. It is twice this once one has a gradient.
MAX_BATCH = 16  # Without a gradient. Past this the GPU is the limit, and not Python.
_FIRST_PATIENCE = 3
_MAX_SIGNATURES = 64  # That are being counted, for each network.
_PAUSE = 1000  # Calls of a role that get no graph after one that was too large. R1 comes again within about 100.
_FAILED, _TOO_LARGE = -1, -2  # In place of a signature's count.

Body = Callable[[], Any]  # Returns the tensors that it takes as inputs, which it has made itself, and its result.


class Role(enum.Enum):
    """Each has a pool, so that what a generator's forward pass keeps outlasts the calls before its backward pass."""

    MAIN = enum.auto()
    JUDGE = enum.auto()  # A discriminator that is not being trained.
    SMALL = enum.auto()  # A mapping, or the augmentation.


class _PastTheBound(str):
    """The reason why a call has no graph, if that is its size."""


class _Stage(NamedTuple):
    graph: Any
    inputs: list[Tensor]
    result: Any


class Recording(NamedTuple):
    """One graph, or a forward pass and the backward pass that reads what it has left in the pool."""

    pool: capture.Pool
    stages: list[_Stage]


class _Device:
    def __init__(self) -> None:
        self.graphs: weakref.WeakKeyDictionary[nn.Module, dict[Any, Recording]] = weakref.WeakKeyDictionary()
        # torch ends a pool with its last graph.
        self.pools: weakref.WeakValueDictionary[Role, capture.Pool] = weakref.WeakValueDictionary()
        # cuBLAS keeps a workspace for each stream, in the pool of the first graph that needs it, so pools cannot share
        # streams. torch deals streams out from small sets, and programs seldom compute on those of high priority.
        self.streams = {role: [torch.cuda.Stream(priority=-1) for _ in range(2)] for role in Role}
        self.last_replay = torch.cuda.Event()
        self.patience = _FIRST_PATIENCE  # The call that is captured. It doubles whenever graphs are given up.
        self.trains = False  # Whether a backward pass has been captured.
        self.pauses = dict.fromkeys(Role, 0)  # The calls that must pass before the next capture.

    def count(self) -> int:
        return sum(map(len, self.graphs.values()))

    def size(self) -> int:
        return sum(pool.size for pool in self.pools.values())

    def pool(self, role: Role, slab: int = 0) -> capture.Pool:
        return self.pools.get(role) or self.pools.setdefault(role, capture.Pool(self.streams[role], slab))

    def release(self, roles: Sequence[Role] = tuple(Role)) -> None:
        before, pools = self.count(), [self.pools.pop(role, None) for role in roles]
        for network, kept in list(self.graphs.items()):
            self.graphs[network] = {key: found for key, found in kept.items() if found.pool not in pools}
        if self.count() < before:
            self.patience *= 2

    def vacate(self, roles: Sequence[Role]) -> None:
        """Let other tensors have the memory of these pools, which torch allows only once its cache is emptied."""
        if any(role in self.pools for role in roles):
            self.release(roles)
            torch.cuda.empty_cache()


lock = threading.RLock()  # For every function below that has no `with lock` of its own.
_devices: dict[int, _Device] = {}
# How often each signature has come, or why its capture failed.
_sightings: weakref.WeakKeyDictionary[nn.Module, dict[Any, int]] = weakref.WeakKeyDictionary()


def _device() -> _Device:
    index = _compat.current_device()
    return _devices.get(index) or _devices.setdefault(index, _Device())


def can_replay_on(x: Tensor) -> bool:
    is_current = x.is_cuda and x.get_device() == _compat.current_device()
    return _settings.GRAPHS.is_on() and capture.IS_SUPPORTED and is_current and not _compat.is_capturing()


def make_room_for_training() -> None:
    """Give up the graphs that were captured before it was known how much memory training needs."""
    for device in _devices.values():
        if not device.trains and not _compat.is_capturing():
            with lock:
                device.vacate([Role.MAIN, Role.JUDGE])


def find(network: nn.Module, key: Any) -> Recording | None:
    return _device().graphs.get(network, {}).get(key)


def replay(recording: Recording, given: Sequence[Tensor], stage: int = 0) -> Any:
    """The result's tensors are new ones, unless they are among those given."""
    (graph, inputs, result), turn = recording.stages[stage], _device().last_replay
    turn.wait()
    recording.pool.keeps = None
    with torch.inference_mode(False), torch.no_grad():
        for own, tensor in zip(inputs, given):
            own.copy_(tensor)
        graph.replay()
    made = tensors_in(result)
    fresh = dict(zip(map(id, made), _compat.copies_of(made)))
    fresh.update(zip(map(id, inputs), given))
    turn.record()
    return mapped(result, lambda own: fresh[id(own)])


def _record(pool: capture.Pool, bodies: Sequence[Body]) -> Recording:
    recorded = pool.record(bodies)
    # Inputs are written just before a replay and results are read just after it, so later graphs may use their memory.
    unowned = {id(tensor): _compat.unowned(tensor) for tensor in tensors_in(recorded)}
    return Recording(pool, [_Stage(graph, *mapped(made, lambda t: unowned[id(t)])) for graph, made in recorded])


def keep(
    network: nn.Module, key: Any, role: Role, bodies: Callable[[], Sequence[Body]], kept: int | None = None
) -> str | None:
    """Capture each body in turn. Returns why there is no recording, if there is none. For a call with a gradient,
    `kept` is the bytes that its forward pass leaves for the backward pass."""
    device, (free, total), trains = _device(), torch.cuda.mem_get_info(), kept is not None
    share = MEMORY_SHARE * (2 if trains or device.trains else 1)
    failure = "GPU memory is short" if free + device.size() < 2 * share * total else capture.obstacle()
    if failure:
        return failure
    if device.count() >= MAX_GRAPHS:
        device.release()
    if trains or device.trains:
        torch.cuda.empty_cache()  # The pool takes the place of what earlier calls have left there.
    # Only a capture tells what a new pool needs. Begun with no slab at all, it may take twice that.
    guess = kept * 3 // 2 if kept and kept > capture.LITTLE and role not in device.pools else 0
    try:
        recording = _record(device.pool(role, guess), bodies())
        if guess or (trains and recording.pool.is_fragmented()):
            need, patience = recording.pool.need, device.patience
            del recording
            device.release([role])  # Its other graphs come back when their calls do.
            device.patience = patience
            torch.cuda.empty_cache()
            recording = _record(device.pool(role, need), bodies())
    except RuntimeError as error:
        failure = f"capturing it failed ({str(error).splitlines()[0]})"
    else:
        if device.size() <= share * total:
            device.graphs.setdefault(network, {})[key] = recording
            if trains and not device.trains:
                device.trains, device.patience = True, _FIRST_PATIENCE
            return None
        failure = _PastTheBound(f"it would keep more than {share:.0%} of the GPU's memory")
        del recording
    device.release([role])
    torch.cuda.empty_cache()
    return failure


def count_call(
    network: nn.Module,
    key: Any,
    role: Role,
    capture_it: Callable[[], str | None],
    is_ready: bool = True,
    trains: bool = False,
) -> None:
    """For a call that has no graph. `capture_it` is called once the key has come often enough, and again only if its
    graph has been given up."""
    seen, device = _sightings.setdefault(network, {}), _device()
    if len(seen) >= _MAX_SIGNATURES:
        seen.clear()
    count = seen.get(key, 0)
    seen[key] = count + (count >= 0)
    device.pauses[role] = max(device.pauses[role] - 1, 0)
    # Once the pools hold a backward pass, another that runs without a graph needs its memory on top of theirs.
    head_start = _FIRST_PATIENCE if trains and device.trains else 1
    if is_ready and count >= 0 and count + head_start >= device.patience and not device.pauses[role]:
        failure = capture_it()
        is_too_large = trains and isinstance(failure, _PastTheBound)
        seen[key] = _TOO_LARGE if is_too_large else _FAILED if failure else 0
        log.note(type(network).forward, f"has no CUDA graph: {failure}" if failure else "is replayed as a CUDA graph")
    if seen[key] == _TOO_LARGE:
        # On top of its role's pool, this call's memory could exceed the peak of the author's code.
        device.vacate([role])
        device.pauses[role] = _PAUSE


def call(network: nn.Module, role: Role, run: Callable[..., Any], given: tuple[Any, dict[str, Any]]) -> Any:
    """`run(network, *arguments, **options)` for the pair `given`, where `run` is the network's known method and no
    gradient is needed."""
    tensors = tensors_in(given)
    is_wanted = can_replay_on(tensors[0]) and tensors[0].shape[:1] <= (MAX_BATCH,)
    signature = signatures.of_call(network, given, tensors) if is_wanted else None
    if signature is None:
        return run(network, *given[0], **given[1])
    with lock:
        recording = find(network, signature.key)
        if recording is not None:
            return replay(recording, tensors)

    def body() -> tuple[list[Tensor], Any]:
        arguments, options = own = mapped(given, torch.empty_like)
        return tensors_in(own), run(network, *arguments, **options)

    result = run(network, *given[0], **given[1])  # This lets cuDNN choose its kernels, which it cannot in a capture.
    with lock:
        count_call(network, signature.key, role, lambda: keep(network, signature.key, role, lambda: [body]))
    return result
