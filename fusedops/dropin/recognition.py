"""Starts the repairs when the process shows known content."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, ContextManager

from fusedops.dropin import content, repairs
from fusedops.dropin.repairs import checkpoints


def notice_module(module: ModuleType) -> None:
    """For a module, about to run, whose name the known repositories use."""
    if repairs.content_is_known() or module.__name__.startswith(("fusedops.", "torch.")):
        return
    file = vars(module).get("__file__")
    folders = vars(module).get("__path__") or ([os.path.dirname(file)] if file else [])
    if (file and content.is_known_file(Path(file))) or any(content.has_known_sources(Path(f)) for f in folders):
        repairs.start(True)


def notice_program(torch: ModuleType) -> None:
    """A script often meets a removed name before it imports its network, so look ahead when it imports torch."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    if (
        torch.__name__ == "torch"
        and script
        and not repairs.content_is_known()
        and content.is_known_program(Path(script))
    ):
        repairs.start(True)


def _start_for_checkpoint(torch: Any, refusal: Exception, stream: BinaryIO) -> ContextManager[None] | None:
    if repairs.has_started() or not content.is_known_checkpoint(stream):
        return None
    repairs.start(True)
    return contextlib.nullcontext()


def notice_checkpoints(torch: ModuleType) -> None:
    """If torch.load refuses a known checkpoint before the repairs have started, it tries again with them."""
    if torch.__name__ == "torch" and not repairs.has_started():
        checkpoints.retry_refusals(torch, _start_for_checkpoint)
