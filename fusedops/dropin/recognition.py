"""Decides whether a request gets our extension, and starts the repairs when the process shows known content."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any, BinaryIO, ContextManager, Sequence

from fusedops.dropin import content, imports, repairs
from fusedops.dropin.repairs import checkpoints
from fusedops.dropin.sources import Extension, differences, trusted

_refused: set[str] = set()


def accepts(extension: Extension, sources: Sequence[Path]) -> bool:
    """Whether to stand in for these sources. Says once why not, if they look like a changed copy."""
    found = differences(extension, sources)
    if found is None:
        return False
    if not found or extension.name in trusted():
        imports.attempt("its repairs", repairs.start, True)
        return True
    if extension.name not in _refused:  # NVIDIA's loader goes on to ask torch's, with copies of the same files.
        _refused.add(extension.name)
        warnings.warn(
            f"fusedops leaves the extension {extension.name!r} to be compiled, because {'; '.join(found)}. If the "
            f"change does not alter what it computes, set FUSEDOPS_TRUST={','.join([*trusted(), extension.name])} "
            "to use ours.",
            RuntimeWarning,
            stacklevel=2,
        )
    return False


def fill_plugin(plugin: ModuleType, extension: Extension) -> ModuleType:
    adapter = importlib.import_module(f"fusedops.dropin.{extension.adapter}")
    plugin.__doc__ = f"fusedops, standing in for the compiled extension {extension.name}."
    vars(plugin).update({name: getattr(adapter, ours) for name, ours in extension.functions.items()})
    return plugin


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
