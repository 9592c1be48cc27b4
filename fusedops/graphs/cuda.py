"""Every call to CUDA that graphs need. tests/host/graphs.py stands in for it where there is no GPU."""

from __future__ import annotations

import contextlib
import functools
import gc
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import torch
from torch import Tensor

from fusedops import _compat
from fusedops.graphs import branch
from fusedops.graphs.nested import mapped, tensors_in
from fusedops.graphs.policy import Layout

# Before 2.3, only the capturing stream's allocations go to a graph's pool (pytorch#114320).
IS_SUPPORTED = _compat.TORCH_VERSION >= (2, 3)
_IS_COUNTED = _compat.TORCH_VERSION >= (2, 0)
_NO_POOL, _DEFAULT_STREAM = (0, 0), 0  # As `torch.cuda.memory_snapshot` names them.
_SMALLEST_BLOCK = 512  # Bytes. Our captures leave such blocks on their streams, for torch's Philox seed and offset.

_private: Any = torch._C
_empty_cache = getattr(_private, "_cuda_emptyCache", None)  # torch's own, before `watch_allocator` wraps it.
_fractions: dict[int, float] = {}  # What the program has set, for a torch that cannot be asked.
_our_pools: set[tuple[int, int]] = set()  # Their handles. A closed one's memory stays until the cache is emptied.


class Input(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype


class Pass(NamedTuple):
    """What one graph does. The function takes a contiguous tensor for each input, and must draw no random number."""

    inputs: Sequence[Input]
    function: Callable[[list[Tensor]], Any]
    side_room: int = 0  # The bytes by which a second stream may run ahead.


def can_replay_on(device: torch.device) -> bool:
    is_current = device.type == "cuda" and device.index == _compat.current_device()
    return IS_SUPPORTED and is_current and not _compat.is_capturing()


def has_caching_allocator() -> bool:
    return torch.cuda.get_allocator_backend() == "native" and bool(torch.cuda.memory_reserved())


def allocated(device: torch.device) -> int:
    """Bytes, or 0 where torch keeps no count."""
    if not (_IS_COUNTED and device.type == "cuda" and torch.cuda.get_allocator_backend() == "native"):
        return 0
    return int(torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["current"])


def start_cublas(device: torch.device) -> None:
    """Its first use on a stream takes a workspace, which would count towards whichever call came first."""
    if _IS_COUNTED and device.type == "cuda":
        torch.cuda.current_blas_handle()


def memory(device: torch.device) -> tuple[int, int]:
    """The bytes that this process could still have for tensors or graphs, and the most that it may have in all."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * (_compat.memory_fraction(device.index) or _fractions.get(device.index, 1.0)))
    return min(free + torch.cuda.memory_reserved(device), allowed) - allocated(device), allowed


def empty_cache() -> None:
    if _empty_cache is not None and torch.cuda.is_initialized():
        _empty_cache()


def _may_serve_a_graph(segment: dict[str, Any]) -> bool:
    """A graph that allocated nothing has no pool. But the default stream cannot be captured, so the graph's workspace
    is a block that was allocated on another one."""
    if segment["segment_pool_id"] != _NO_POOL:
        return segment["segment_pool_id"] not in _our_pools
    sizes = [block["size"] for block in segment["blocks"] if block["state"] == "active_allocated"]
    return segment["stream"] != _DEFAULT_STREAM and max(sizes, default=0) > _SMALLEST_BLOCK


def can_free_cublas_workspaces() -> bool:
    """cuBLAS keeps a workspace for each thread and stream, and torch can only free them all. That is unsafe if a graph
    of the program's own might use one. Ours cannot be captured then: their workspaces would add to every later peak."""
    return not any(map(_may_serve_a_graph, torch.cuda.memory_snapshot()))


def watch_allocator(free_graphs: Callable[[], None]) -> None:
    """torch's public functions look these up on each call, so it does not matter how the program imported them."""

    def emptying(original: Callable[[], None]) -> None:
        free_graphs()
        original()

    def limiting(original: Callable[[float, int], None], fraction: float, device: int) -> None:
        original(fraction, device)
        _fractions[device] = fraction
        free_graphs()

    wrappers: dict[str, Callable[..., None]] = {
        "_cuda_emptyCache": emptying,
        "_accelerator_emptyCache": emptying,
        "_cuda_setMemoryFraction": limiting,
    }
    for name, wrapper in wrappers.items():
        if IS_SUPPORTED and hasattr(_private, name):
            setattr(_private, name, functools.partial(wrapper, getattr(_private, name)))


@functools.lru_cache(maxsize=None)
def _streams(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.Stream]:
    """torch deals streams out from small sets, and programs seldom compute on those of high priority."""
    return torch.cuda.Stream(device, priority=-1), torch.cuda.Stream(device, priority=-1)


@functools.lru_cache(maxsize=64)
def _current_stream(device: torch.device, handle: int) -> torch.cuda.Stream:
    """For the one that has this handle. Asking torch takes as long as launching a graph."""
    return torch.cuda.current_stream(device)


def _allocate(like: Input, device: torch.device) -> Tensor:
    """In deterministic mode `torch.empty` fills its result, and each replay would repeat that over the input."""
    tensor = torch.empty(0, dtype=like.dtype, device=device)
    storage = torch.UntypedStorage(torch.Size(like.shape).numel() * tensor.element_size(), device=device)
    return tensor.set_(storage).view(like.shape)


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """The garbage may hold another graph, and destroying one is not allowed during a capture."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


class Graph(NamedTuple):
    """Its tensors do not own their memory. Inputs are written just before a replay and results are read just after it,
    so the pool's other graphs may use that memory too."""

    recorded: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    result: Any

    def replay(self, given: Sequence[Tensor]) -> Any:
        """The result's tensors are new ones, unless they are among those given."""
        with torch.inference_mode(False), torch.no_grad():
            if given:
                torch._foreach_copy_(self.inputs, list(given))
            self.recorded.replay()
        made = tensors_in(self.result)
        fresh = dict(zip(map(id, made), _compat.copies_of(made)))
        fresh.update(zip(map(id, self.inputs), given))
        return mapped(self.result, lambda own: fresh[id(own)])


class SideStream(NamedTuple):
    stream: torch.cuda.Stream

    def wait_for_main(self) -> None:
        self.stream.wait_stream(torch.cuda.current_stream())

    def run(self, work: Callable[[], branch.Result]) -> branch.Result:
        """The main stream's later kernels wait for those of `work`."""
        main = torch.cuda.current_stream()
        try:
            with torch.cuda.stream(self.stream):
                return work()
        finally:
            main.wait_stream(self.stream)


class GraphPool:
    """The memory that some graphs of the current device share. Their replays take turns."""

    def __init__(self, device: torch.device, layout: Layout) -> None:
        self.size, self.layout = 0, layout
        self._device, self._handle = device, torch.cuda.graph_pool_handle()
        _our_pools.add(self._handle)
        self._stream, self._side_stream = _streams(device)
        self._last_replay = torch.cuda.Event()
        self._recorded: list[torch.cuda.CUDAGraph] = []

    def capture(self, passes: Sequence[Pass]) -> list[Graph]:
        """A later pass may read what an earlier one has left in the pool. Nothing runs on the GPU.

        The caller has made sure that `can_free_cublas_workspaces`, and holds the other threads.
        """

        def captured(one: Pass) -> Graph:
            try:
                return self._capture(one)
            finally:
                _private._cuda_clearCublasWorkspaces()  # They go back to the pool, like all else that the graph uses.

        _private._cuda_clearCublasWorkspaces()  # A graph must use none that lies outside its pool.
        if self.layout.slab and not self._recorded:
            captured(Pass([], self._reserve_slab))  # This graph is never replayed.
        graphs = list(map(captured, passes))
        unowned = {id(tensor): _compat.unowned(tensor) for tensor in tensors_in(graphs)}
        return [Graph(recorded, *mapped(tensors, lambda t: unowned[id(t)])) for recorded, *tensors in graphs]

    def replay(self, graph: Graph, given: Sequence[Tensor]) -> Any:
        stream = _current_stream(self._device, _compat.raw_stream(self._device.index))
        self._last_replay.wait(stream)
        try:
            return graph.replay(given)
        finally:
            self._last_replay.record(stream)

    def close(self) -> None:
        """The memory can then be had by emptying the cache, as torch also does before it reports that none is left."""
        while self._recorded:
            self._recorded.pop().reset()

    def _reserve_slab(self, _: list[Tensor]) -> None:
        """The slab's size leaves out cuBLAS's workspaces, so this thread and autograd's take room for theirs first."""
        with torch.enable_grad():
            x = torch.empty(8, 8, dtype=torch.float32, device=self._device, requires_grad=True)
            y = torch.addmm(x[0], x, x)
            if self.layout.has_backward:
                torch.autograd.grad(y, x, x.detach())
        torch.UntypedStorage(self.layout.slab, device=self._device)

    def _capture(self, one: Pass) -> Graph:
        """torch's own helper would also wait for the GPU and empty the allocator's cache."""
        recorded, reserved = torch.cuda.CUDAGraph(), torch.cuda.memory_reserved()
        # Beginning a capture resets the Philox offset that all graphs share. The program's own may be in flight.
        current = torch.cuda.current_stream()
        self._stream.wait_stream(current)
        # Tensors that torch makes for that offset outlive the capture, so they must be ordinary ones.
        with _without_collecting(), torch.inference_mode(False), torch.no_grad(), torch.cuda.stream(self._stream):
            recorded.capture_begin(self._handle, capture_error_mode="thread_local")
            try:
                with branch.offering(SideStream(self._side_stream), one.side_room):
                    inputs = [_allocate(like, self._device) for like in one.inputs]
                    result = one.function(inputs)
            finally:
                self._end(recorded)
        current.wait_stream(self._stream)
        self.size += max(torch.cuda.memory_reserved() - reserved, 0)
        return Graph(recorded, inputs, result)

    def _end(self, recorded: torch.cuda.CUDAGraph) -> None:
        try:
            recorded.capture_end()
        except RuntimeError:
            # CUDA has cancelled the capture, and torch's allocator and generator still think that it is under way.
            _compat.abandon_capture(self._device.index, self._handle)
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self._device)
            empty.capture_end()
            raise
        self._recorded.append(recorded)
