"""Tries a fork's own `forward` once for each signature, on copies of its inputs, before it runs as a whole network.

wiring.py has read its syntax. If it also reads no value of a tensor, every such call takes the same way through it.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from fusedops import _compat
from fusedops.graphs import slots
from fusedops.graphs.keys import is_opaque
from fusedops.graphs.nested import mapped, tensors_in
from fusedops.graphs.policy import Fate
from fusedops.networks import echoes, evaluation, repeats
from fusedops.networks.draws import Draws
from fusedops.networks.plans import SEVERAL_RESULTS, Plan
from fusedops.networks.steps import Unusual
from fusedops.networks.wiring import RandomChoice


def _storages(tensors: Sequence[Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


def _fault_in(result: Any, plan: Plan, leaves: list[Tensor]) -> str | None:
    tensors = tensors_in(result)
    if not tensors or is_opaque(mapped(echoes.put_back(result, leaves), lambda _: None)):
        return "its result is not made of tensors and numbers"
    if plan.needs_grad and len(tensors) > 1:
        return SEVERAL_RESULTS
    if len(_storages([*leaves, *tensors])) < len(_storages(leaves)) + len(tensors):
        return "one of its results shares its memory with another tensor"
    return None


def _try(plan: Plan, inputs: Sequence[Tensor]) -> str | None:
    leaves = evaluation.leaves_for(plan, [tensor.detach().clone() for tensor in inputs])
    draws = Draws(plan.device, torch.Generator(plan.device).manual_seed(0))
    handed: list[tuple[Tensor, int]] = []
    mode = plan.mode(True, draws)._replace(handed=handed)
    fault = _fault_in(evaluation.forward(plan, leaves, mode).result, plan, leaves)
    if fault:
        return fault
    if any(tensor._version != version for tensor, version in handed):
        return "it edits a tensor that a layer's last pass may not yet have read"
    if not all(index in plan.averages or torch.equal(*pair) for index, pair in enumerate(zip(leaves, inputs))):
        return "it changes one of its tensors, or one has a NaN"
    recorder = repeats.tapes.Recorder([*leaves, *draws.tensors])
    with recorder.recording():
        evaluation.forward(plan, leaves, plan.mode(True, draws.again()))
    return recorder.obstacle


def _fault(plan: Plan, inputs: Sequence[Tensor]) -> str | None:
    try:
        with torch.inference_mode(False):  # Its tensors would have no versions.
            return _try(plan, inputs)
    except (RandomChoice, Unusual):
        raise
    except Exception as error:
        return f"it does more with its layers than connect them ({error!r:.200})"


def obstacle(plan: Plan, inputs: Sequence[Tensor]) -> str | None:
    """Why such calls must run as written, if they must."""
    if not _compat.may_synchronize():
        return "it has a `forward` of its own, whose trial would have had to wait for the GPU"
    slots.make_room(plan.device, Fate.RENEW)
    try:
        if not _fault(plan, inputs):
            return None
        plan.unchain()
        return _fault(plan, inputs)
    except (RandomChoice, Unusual) as reason:
        return str(reason)
