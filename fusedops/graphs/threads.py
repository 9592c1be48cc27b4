"""Keeps other threads off the GPU during a capture, in which their random draws and their waits would fail.

A web server's threads can be held: while its event loop is paused, its idle workers get no work.
"""

from __future__ import annotations

import asyncio
import contextlib
import queue
import sys
import threading
import traceback
from types import FrameType
from typing import Iterator

# The threads that these packages start show progress, feed queues, write logs or serve a notebook.
_HARMLESS = {"tqdm", "multiprocessing", "imageio_ffmpeg", "tensorboard", "ipykernel", "IPython", "zmq", "execnet"}
_GO_BETWEENS = ("threading", "decorator")  # IPython's thread for its history starts in a decorated method.
_HARMLESS_IN_TORCH = "torch.utils.data._utils.pin_memory"
OURS = "fusedops-cpu"  # Begins the names of our own threads, which never use the GPU.
_LOOP_RUNNERS = {"asyncio", "uvicorn", "uvloop"}
_IDLE_WORKER = [("threading", "wait"), ("queue", "get"), ("anyio._backends._asyncio", "run")]  # Innermost first.
_SLEEPING_UNTIL_SHUTDOWN = ("gradio.blocks", "block_thread")
_PATIENCE = 0.1  # Seconds, for an event loop to pause.
MIGHT_USE_GPU = "another thread might be using the GPU"


def _calls(frame: FrameType) -> list[tuple[str, str]]:
    """Each one's module and function, innermost first."""
    return [(each.f_globals.get("__name__", ""), each.f_code.co_name) for each, _ in traceback.walk_stack(frame)]


def _is_harmless(frame: FrameType) -> bool:
    starter = next((module for module, _ in reversed(_calls(frame)) if module not in _GO_BETWEENS), "")
    return starter == _HARMLESS_IN_TORCH or (starter.partition(".")[0] in _HARMLESS and "pool" not in starter)


def _others() -> dict[int, FrameType]:
    """The innermost frames of the threads that might use the GPU."""
    ours = {threading.get_ident(), *(each.ident for each in threading.enumerate() if each.name.startswith(OURS))}
    frames = sys._current_frames().items()
    return {thread: frame for thread, frame in frames if thread not in ours and not _is_harmless(frame)}


def _loop_of(frame: FrameType) -> asyncio.AbstractEventLoop | None:
    """The event loop that this thread is running, if any. asyncio tells only a thread's own."""
    for each, _ in traceback.walk_stack(frame):
        if each.f_globals.get("__name__", "").partition(".")[0] in _LOOP_RUNNERS:
            for value in list(each.f_locals.values()):
                loop = value._loop if type(value).__name__ == "Runner" else value
                if isinstance(loop, asyncio.AbstractEventLoop) and loop.is_running():
                    return loop
    return None


def _awake() -> dict[int, FrameType]:
    """Those of the other threads that are not just waiting for an event loop."""
    # A worker that has been given a job still shows the same frames until it runs. So the queues are read first.
    jobs = {each.ident: getattr(each, "queue", None) for each in threading.enumerate()}
    jobless = {thread for thread, own in jobs.items() if isinstance(own, queue.Queue) and own.empty()}

    def is_asleep(thread: int, calls: list[tuple[str, str]]) -> bool:
        return calls[0] == _SLEEPING_UNTIL_SHUTDOWN or (thread in jobless and calls[:3] == _IDLE_WORKER)

    return {thread: frame for thread, frame in _others().items() if not is_asleep(thread, _calls(frame))}


def might_use_gpu() -> bool:
    return bool(_others())


def can_be_held() -> bool:
    return all(map(_loop_of, _awake().values()))


@contextlib.contextmanager
def holding() -> Iterator[bool]:
    """Tells whether every other thread now stays off the GPU until the block ends."""
    paused: set[int] = set()
    arrived, released = threading.Semaphore(0), threading.Event()

    def pause() -> None:
        paused.add(threading.get_ident())
        arrived.release()
        released.wait()

    try:
        for loop in filter(None, map(_loop_of, _awake().values())):
            with contextlib.suppress(RuntimeError):  # It has just been closed.
                loop.call_soon_threadsafe(pause)
                arrived.acquire(timeout=_PATIENCE)
        in_time = paused.copy()  # One that pauses from now on may first give a worker a job.
        yield _awake().keys() <= in_time
    finally:
        released.set()
