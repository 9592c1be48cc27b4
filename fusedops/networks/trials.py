"""Tries a fork's own `forward` once for each signature, leaving no trace, before it runs as a whole network.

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
from fusedops.networks import echoes, evaluation, offloading, repeats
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


def _try(plan: Plan, leaves: list[Tensor]) -> str | None:
    draws = Draws(plan.device, torch.Generator(plan.device).manual_seed(0))
    handed: list[tuple[Tensor, int]] = []
    mode = plan.mode(True, draws)._replace(handed=handed)
    fault = _fault_in(evaluation.forward(plan, leaves, mode).result, plan, leaves)
    if fault:
        return fault
    if any(tensor._version != version for tensor, version in handed):
        return "it edits a tensor that a layer's last pass may not yet have read"
    recorder = repeats.tapes.Recorder([*leaves, *draws.tensors])
    with recorder.recording():
        evaluation.forward(plan, leaves, plan.mode(True, draws.again()))
    return recorder.obstacle


def _alias(tensor: Tensor) -> Tensor:
    """It has a version of its own, even if the tensor was made in inference mode."""
    geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(tensor.untyped_storage(), *geometry)


def _try_and_undo(plan: Plan, inputs: Sequence[Tensor]) -> str | None:
    """The weights' old values wait on the host. A copy on the GPU would take a small call past the author's peak."""
    own = [t.detach().clone() if i < plan.count or i in plan.averages else _alias(t) for i, t in enumerate(inputs)]
    leaves, before = evaluation.leaves_for(plan, [t.detach() for t in own]), list(map(offloading.to_host, own))
    versions = [tensor._version for tensor in own]
    try:
        fault = _try(plan, leaves)
    finally:
        changed = [i for i, old in enumerate(before) if not torch.equal(leaves[i], old.to(plan.device))]
        for index in changed:
            if own[index]._version != versions[index]:  # Otherwise the edit is another thread's, and must stay.
                own[index].copy_(before[index])
    is_changed = not set(changed) <= set(plan.averages)
    return "it changes one of its tensors, or one has a NaN" if is_changed else fault


def _fault(plan: Plan, inputs: Sequence[Tensor]) -> str | None:
    try:
        with torch.inference_mode(False):  # Its tensors would have no versions.
            return _try_and_undo(plan, inputs)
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
        fault = _fault(plan, inputs)
        if not fault or plan.needs_grad:  # Unchained, it would keep two tensors for each that the author's code does.
            return fault
        plan.unchain()
        return _fault(plan, inputs)
    except (RandomChoice, Unusual) as reason:
        return str(reason)
