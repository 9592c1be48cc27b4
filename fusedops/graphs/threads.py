"""Whether another thread might use the GPU. During a capture, its random draws and its waits would fail."""

from __future__ import annotations

import sys
import threading
import traceback
from types import FrameType

# The threads that these packages start show progress, feed queues, write logs or serve a notebook.
_HARMLESS = {"tqdm", "multiprocessing", "imageio_ffmpeg", "tensorboard", "ipykernel", "IPython", "zmq", "execnet"}
_GO_BETWEENS = ("threading", "decorator")  # IPython's thread for its history starts in a decorated method.
_HARMLESS_IN_TORCH = "torch.utils.data._utils.pin_memory"
OURS = "fusedops-cpu"  # Begins the names of our own threads, which never use the GPU.


def _is_harmless(frame: FrameType) -> bool:
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(frame)]
    starter = next((name for name in reversed(modules) if name not in _GO_BETWEENS), "")
    return starter == _HARMLESS_IN_TORCH or (starter.partition(".")[0] in _HARMLESS and "pool" not in starter)


def might_use_gpu() -> bool:
    ours = {threading.get_ident(), *(each.ident for each in threading.enumerate() if each.name.startswith(OURS))}
    return not all(_is_harmless(frame) for thread, frame in sys._current_frames().items() if thread not in ours)
