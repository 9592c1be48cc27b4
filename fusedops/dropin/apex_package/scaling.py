"""apex.amp's loss scale. torch's GradScaler unscales once a step, and apex unscales after every backward pass."""

from __future__ import annotations

import math
from typing import Any, Iterable, Optional, Tuple

import torch
from torch import Tensor

from fusedops.ops.multi_tensor import apply, rules

__all__ = ["LossScaler"]

# A scaled gradient, the unscaled one of earlier passes if there is one, and the tensor for their sum.
Move = Tuple[Tensor, Optional[Tensor], Tensor]


class LossScaler:
    """A fixed scale, or with "dynamic" one that falls at an overflow and rises after `scale_window` good passes.

    Programs and stored checkpoints use the attributes, so they have apex's names.
    """

    def __init__(
        self,
        loss_scale: float | str,
        init_scale: float = 2.0**16,
        scale_factor: float = 2.0,
        scale_window: int = 2000,
        min_loss_scale: float | None = None,
        max_loss_scale: float = 2.0**24,
    ) -> None:
        self.dynamic = str(loss_scale).strip().lower() == "dynamic"
        try:
            self._loss_scale = min(init_scale, max_loss_scale) if self.dynamic else float(loss_scale)
        except ValueError:
            self._loss_scale = math.nan
        if not 0 < self._loss_scale < math.inf:
            raise ValueError(f'loss_scale must be "dynamic" or a number above 0, got {loss_scale!r}.')
        self._scale_factor, self._scale_seq_len = scale_factor, scale_window
        self._min_loss_scale, self._max_loss_scale = min_loss_scale, max_loss_scale
        self._unskipped = 0
        self._flags: dict[torch.device, Tensor] = {}  # Set to 1 on the device by a gradient that is not finite.

    def loss_scale(self) -> float:
        return self._loss_scale

    def unscale_into(self, moves: Iterable[Move]) -> None:
        batches: dict[tuple[torch.device, bool], list[list[Tensor]]] = {}
        for move in moves:
            batches.setdefault((move[0].device, move[1] is None), []).append([t for t in move if t is not None])
        for (device, is_first), rows in batches.items():
            if device not in self._flags:
                self._flags[device] = torch.zeros(1, dtype=torch.int32, device=device)
            inverse = 1 / self._loss_scale
            rule = rules.Scale(inverse) if is_first else rules.Axpby(inverse, 1.0, True, False)
            apply(rule, [list(column) for column in zip(*rows)], self._flags[device])

    def update_scale(self) -> bool:
        """Return whether the step must be skipped. A fixed scale skips none, and does not wait for the GPU."""
        overflowed = self.dynamic and any(flag.item() for flag in self._flags.values())
        self._flags.clear()
        self._unskipped = 0 if overflowed else self._unskipped + 1
        if overflowed:
            self._loss_scale = max(self._loss_scale / self._scale_factor, self._min_loss_scale or 0)
        elif self.dynamic and self._unskipped >= self._scale_seq_len:
            self._loss_scale = min(self._loss_scale * self._scale_factor, self._max_loss_scale)
            self._unskipped = 0
        return overflowed

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_flags"}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self).update({name: saved[name] for name in self.state_dict() if name in saved})
