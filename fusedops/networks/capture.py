"""Records a CUDA graph behind a program's back, without disturbing it."""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
import traceback
from typing import Any, Callable, NamedTuple, Sequence, TypeVar

import torch

from fusedops._compat import TORCH_VERSION, stop_allocating_to_pool
from fusedops.ops.replay import at_each_launch

Result = TypeVar("Result")

IS_SUPPORTED = TORCH_VERSION >= (2, 1)  # From then on, a capture need not forbid other threads' calls to CUDA.
LITTLE = 1 << 28  # Bytes that are not worth capturing again for.

# During a capture, another thread that draws random numbers on the GPU or synchronises with it gets an error. Threads
# that these packages start do neither: they show progress, feed queues, write logs or serve a notebook.
_HARMLESS = {"tqdm", "multiprocessing", "imageio_ffmpeg", "tensorboard", "ipykernel", "IPython", "zmq", "execnet"}
_HARMLESS_IN_TORCH = "torch.utils.data._utils.pin_memory"
READER = "fusedops-reader"  # Begins the names of our own threads, which only decode images.


def _is_harmless(frame: Any) -> bool:
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(frame)]
    starter = next((name for name in reversed(modules) if name != "threading"), "")
    return starter == _HARMLESS_IN_TORCH or (starter.partition(".")[0] in _HARMLESS and "pool" not in starter)


def obstacle() -> str | None:
    ours = {threading.get_ident(), *(each.ident for each in threading.enumerate() if each.name.startswith(READER))}
    others = [frame for thread, frame in sys._current_frames().items() if thread not in ours]
    if not all(map(_is_harmless, others)):
        return "another thread might be using the GPU"
    if torch.cuda.get_allocator_backend() != "native" or not torch.cuda.memory_reserved():
        return "torch's caching allocator is not in use"
    return None


class _Branch(NamedTuple):
    stream: Any
    results: list[Any]  # Kept, so that the branch does not reuse their memory before the main line has read them.


_branch: _Branch | None = None  # During a capture.


def ahead(work: Callable[[], Result]) -> Result:
    """Call `work`, which reads only weights and what the network had computed before its first layer.

    A graph gets it on a branch, which runs beside the earlier layers. Such kernels are too small to fill the GPU.
    """
    if _branch is None or torch.is_grad_enabled():
        return work()
    main = torch.cuda.current_stream()
    if not _branch.results:
        _branch.stream.wait_stream(main)
    try:
        with torch.cuda.stream(_branch.stream):
            result = work()
    finally:
        main.wait_stream(_branch.stream)
    _branch.results.append(result)
    return result


def catch_up() -> None:
    """Let later work that runs `ahead` read what the main line has written so far."""
    if _branch is not None and _branch.results:
        _branch.stream.wait_stream(torch.cuda.current_stream())


def allocated() -> int:
    """torch's own peak belongs to the program, so it cannot be reset to measure a capture."""
    if torch.cuda.get_allocator_backend() != "native":  # A program's own allocator may have no statistics.
        return 0
    return int(torch.cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["current"])


def _reserve(slab: int) -> None:
    """Leave a free piece of `slab` bytes in the pool that is being captured into.

    cuBLAS keeps a workspace for each thread and stream for good. One that lay in the slab would keep all of it, so this
    thread and autograd's first take theirs.
    """
    with torch.enable_grad():
        x = torch.empty(8, 8, device="cuda", requires_grad=True)
        torch.autograd.grad(torch.addmm(x[0], x, x), x, x.detach())
    torch.empty(slab, dtype=torch.uint8, device="cuda")


class Pool:
    """The memory that some graphs of the current device share. It begins as one piece of `slab` bytes."""

    def __init__(self, streams: Sequence[Any], slab: int = 0) -> None:
        self.size, self.slab = 0, slab
        self.need = 0  # The most bytes that were seen in use at once.
        self.keeps: object = None  # Names the forward pass whose intermediate results it holds, if it still does.
        self._handle, (self._stream, self._side) = torch.cuda.graph_pool_handle(), streams

    def is_fragmented(self) -> bool:
        """Whether a new pool, with a slab of `need` bytes, would be much smaller. torch takes a new piece for each
        tensor that fits in no free one, and never joins pieces."""
        return self.need > 1.2 * self.slab and self.size - self.need > max(self.need / 5, LITTLE)

    def record(self, bodies: Sequence[Callable[[], Any]]) -> list[tuple[Any, Any]]:
        """The graph and the result of each body, which is not run on the GPU."""
        # This graph is never replayed: it would overwrite the bodies' inputs. It holds the pool until they have theirs.
        opening = self._record(lambda: _reserve(self.slab)) if self.slab and not self.size else None
        used = [allocated()]
        with at_each_launch(lambda: used.append(allocated())):
            recorded = [self._record(body) for body in bodies]
        del opening
        self.need = max(self.need, max(used) - used[0])
        return recorded

    def _record(self, body: Callable[[], Any]) -> tuple[Any, Any]:
        """torch's own helper would also wait for the GPU and empty the allocator's cache."""
        global _branch
        graph, before, collects = torch.cuda.CUDAGraph(), torch.cuda.memory_reserved(), gc.isenabled()
        gc.disable()  # Destroying another graph is not allowed during a capture.
        _branch = _Branch(self._side, [])
        try:
            # Tensors that torch makes for its random numbers outlive the capture, so they must be ordinary ones.
            with torch.inference_mode(False), torch.no_grad(), torch.cuda.stream(self._stream):
                graph.capture_begin(self._handle, capture_error_mode="thread_local")
                try:
                    result = body()
                finally:
                    self._end(graph)
        finally:
            _branch = None
            if collects:
                gc.enable()
        self.size += max(torch.cuda.memory_reserved() - before, 0)
        return graph, result

    def _end(self, graph: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # CUDA has cancelled the capture, and torch's allocator and generator still think that it is under way.
            with contextlib.suppress(RuntimeError):
                stop_allocating_to_pool(torch.cuda.current_device(), self._handle)
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device="cuda")
            empty.capture_end()
            raise
