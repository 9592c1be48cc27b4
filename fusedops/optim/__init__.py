"""apex's fused optimizers, with its constructor arguments and its state-dict keys, and without apex."""

from fusedops.optim._adam import FusedAdam
from fusedops.optim._clip import clip_grad_norm_
from fusedops.optim._layerwise import FusedLAMB, FusedNovoGrad
from fusedops.optim._plain import FusedAdagrad, FusedSGD

__all__ = ["FusedAdagrad", "FusedAdam", "FusedLAMB", "FusedNovoGrad", "FusedSGD", "clip_grad_norm_"]
