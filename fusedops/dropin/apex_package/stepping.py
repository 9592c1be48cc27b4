"""What apex.amp adds to an optimizer: unscaled gradients after each backward pass, and no step after an overflow."""

from __future__ import annotations

import functools
import types
from typing import Any, Callable

import torch
from torch import Tensor

from fusedops.dropin.apex_package import casts
from fusedops.dropin.apex_package.masters import Masters, master_params
from fusedops.dropin.apex_package.scaling import LossScaler, Move


class Stash:
    """Kept on the optimizer as `_amp_stash`."""

    def __init__(self, optimizer: Any, with_masters: bool) -> None:
        self._optimizer, self._with_masters = optimizer, with_masters
        self.masters = Masters(optimizer)
        # The unscaled gradients of earlier passes, set aside while the parameters hold scaled ones.
        self.earlier: dict[Tensor, Tensor | None] | None = None
        self.skip: Callable[[], None] | None = None  # Set by an overflow. The next step calls it and does no more.
        self._has_scaled = False
        for name in ("step", "zero_grad", "add_param_group"):
            self._wrap(name)
        # Programs call these of apex's before they load a checkpoint.
        optimizer._amp_lazy_init = optimizer._lazy_init_maybe_master_weights = self.adopt
        optimizer._amp_stash = self

    def _wrap(self, name: str) -> None:
        """torch's schedulers need `step` to be a bound method, and to keep the marks that they put on it."""
        original, ours = getattr(self._optimizer, name), getattr(self, f"_{name}")
        method = functools.wraps(original)(lambda _, *args, **kwargs: ours(original, *args, **kwargs))
        setattr(self._optimizer, name, types.MethodType(method, self._optimizer))

    def adopt(self) -> None:
        if self._with_masters:
            self.masters.adopt()

    def _add_param_group(self, original: Callable[..., None], param_group: dict[str, Any]) -> None:
        original(param_group)
        self.adopt()

    def _zero_grad(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self.earlier = self.earlier and dict.fromkeys(self.earlier)  # It may be called inside `scale_loss`.
        for master, pair in self.masters.pairs.items():
            master.grad = pair.model.grad = None

    def _step(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        pairs, result = self.masters.pairs, None
        if self.earlier is not None:
            raise RuntimeError("The gradients are still scaled. Give the last amp.scale_loss delay_unscale=False.")
        if pairs and (any(map(callable, args)) or kwargs.get("closure")):
            raise RuntimeError("amp cannot step with a closure and master weights. Use opt_level='O1'.")
        if not self._has_scaled and any(p.grad is None and pairs[p].model.grad is not None for p in pairs):
            raise RuntimeError("The master weights have no gradients. Call backward inside `with amp.scale_loss`.")
        skip, self.skip = self.skip, None
        if skip:
            skip()
        else:
            with casts.disable_casts():
                self.masters.read_model()
                result = original(*args, **kwargs)
                self.masters.write_model()
        for master in pairs:  # The program may clear only the model's gradients.
            master.grad = None
        return result

    def set_aside(self, seen: set[Tensor]) -> None:
        """Before a backward pass. `seen` has the parameters that another optimizer of this pass has taken."""
        if self.earlier is None:
            self.adopt()  # A frozen parameter may be trained by now.
            self.earlier = {p: p.grad for p in master_params(self._optimizer) if p not in seen}
            for p in self.earlier:
                p.grad = self.masters.in_model(p).grad = None
        seen.update(self.earlier)
        self._has_scaled = True

    def put_back(self) -> None:
        """After a backward pass that raised. Programs that run out of memory go on with their next batch."""
        for p, earlier in (self.earlier or {}).items():
            p.grad = earlier
        self.earlier = None

    def unscale(self, scaler: LossScaler) -> None:
        moves: list[Move] = []
        for p, earlier in (self.earlier or {}).items():
            fresh = self.masters.in_model(p).grad
            if fresh is None:
                p.grad = earlier
                continue
            if p in self.masters.pairs:
                p.grad = torch.empty_like(p) if earlier is None else earlier
            moves.append((fresh, earlier, fresh if p.grad is None else p.grad))
        self.earlier = None
        scaler.unscale_into(moves)
