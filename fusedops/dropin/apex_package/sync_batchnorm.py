"""apex.parallel's batch norm, whose statistics are those of all ranks' batches together."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn.modules.batchnorm import _BatchNorm

from fusedops._compat import SYNC_BATCH_NORM_STANDS_ALONE
from fusedops.ops.arguments import widen


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group, total = group, x.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, None]:
        return _SumOverRanks.apply(gradient, ctx.group), None


class SyncBatchNorm(_BatchNorm):
    """With `channel_last` the channels are the input's last axis. `z` is added before the ReLU of `fuse_relu`."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.process_group, self.channel_last, self.fuse_relu = process_group, channel_last, fuse_relu

    # torch.nn.SyncBatchNorm.forward asks for both.
    _check_input_dim: Any = torch.nn.SyncBatchNorm._check_input_dim
    _check_non_zero_input_channels = getattr(torch.nn.SyncBatchNorm, "_check_non_zero_input_channels", None)

    def _track(self, mean: Tensor, unbiased_variance: Tensor) -> None:
        buffers: Any = self
        buffers.num_batches_tracked.add_(1)
        share = 1 / int(buffers.num_batches_tracked) if self.momentum is None else self.momentum
        for running, value in ((buffers.running_mean, mean), (buffers.running_var, unbiased_variance)):
            running.mul_(1 - share).add_(value.detach() * share)

    def _reference(self, x: Tensor, group: Any) -> Tensor:
        """The sums are float64, since the variance is a small difference of two of them."""
        rows = widen(x).transpose(1, -1)
        flat = rows.reshape(-1, self.num_features).double()
        sums = torch.stack([flat.new_full(flat.shape[1:], len(flat)), flat.sum(0), (flat * flat).sum(0)])
        count, total, squares = _SumOverRanks.apply(sums, group)
        mean = total / count
        variance = (squares / count - mean * mean).clamp(min=0)
        if self.track_running_stats:
            self._track(mean, variance * count / (count - 1))
        y = (rows - mean.to(rows.dtype)) * (variance + self.eps).rsqrt().to(rows.dtype)
        result: Tensor = (y * self.weight + self.bias if self.affine else y).transpose(1, -1).to(x.dtype)
        return result

    def _normalise(self, x: Tensor) -> Tensor:
        if not (self.training and distributed.is_available() and distributed.is_initialized()):
            return super().forward(x)
        if x.is_cuda and SYNC_BATCH_NORM_STANDS_ALONE:
            return torch.nn.SyncBatchNorm.forward(self, x)  # type: ignore[arg-type]
        self._check_input_dim(x)
        return self._reference(x, self.process_group or distributed.group.WORLD)

    def forward(self, input: Tensor, z: Tensor | None = None) -> Tensor:
        y = self._normalise(input.movedim(-1, 1)).movedim(1, -1) if self.channel_last else self._normalise(input)
        y = y if z is None else y + z
        return y.relu() if self.fuse_relu else y


def convert_syncbn_model(module: Any, process_group: Any = None, channel_last: bool = False) -> Any:
    """Replace each batch norm by one with the same tensors, so that an optimizer made earlier still trains them."""
    for name, child in module.named_children():
        module.add_module(name, convert_syncbn_model(child, process_group, channel_last))
    if not isinstance(module, _BatchNorm) or isinstance(module, SyncBatchNorm):
        return module
    options = (module.num_features, module.eps, module.momentum, module.affine, module.track_running_stats)
    converted = SyncBatchNorm(*options, process_group, channel_last).train(module.training)
    converted._parameters, converted._buffers = module._parameters, module._buffers
    return converted


def create_syncbn_process_group(group_size: int) -> Any:
    """Divide the ranks into runs of `group_size`, and return this rank's. With 0 they stay together."""
    if group_size == 0:
        return None
    ranks = distributed.get_world_size()
    if group_size < 0 or ranks % group_size:
        raise ValueError(f"group_size must be 0 or divide the {ranks} ranks, got {group_size}.")
    # Every rank must take part in making every group.
    groups = [distributed.new_group(list(range(first, first + group_size))) for first in range(0, ranks, group_size)]
    return groups[distributed.get_rank() // group_size]
