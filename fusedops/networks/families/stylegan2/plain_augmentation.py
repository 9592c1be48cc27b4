"""An augmentation that puts images through the operations of NVIDIA's: a filtered affine warp, and a colour matrix.

Its random matrices are simpler than those of "Training Generative Adversarial Networks with Limited Data".
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from fusedops.networks.families.shared import plain_ops as upfirdn2d
from fusedops.ops import grid_sample as grid_sample_gradfix


class AugmentPipe(nn.Module):
    p: Tensor
    Hz_geom: Tensor

    def __init__(self, low_pass: Tensor) -> None:
        """`low_pass` has 8 taps."""
        super().__init__()
        self.register_buffer("p", torch.ones(()))
        self.register_buffer("Hz_geom", low_pass)
        self.imgfilter = self.noise = self.cutout = 0

    def forward(self, images: Tensor, debug_percentile: None = None) -> Tensor:
        (batch, planes, height, width), device = images.shape, images.device
        sides = (torch.rand(4, device=device) * 5).int()
        images = torch.nn.functional.pad(images, list(sides), "reflect")
        images = upfirdn2d.upsample2d(images, self.Hz_geom, up=2)
        theta = torch.eye(2, 3, device=device) + self.p * torch.randn(batch, 2, 3, device=device) / images.shape[3]
        grid = torch.nn.functional.affine_grid(theta, [batch, planes, 2 * height + 4, 2 * width + 4], False)
        images = grid_sample_gradfix.grid_sample(images, grid)
        images = upfirdn2d.downsample2d(images, self.Hz_geom, down=2, padding=-2, flip_filter=True)
        colours = torch.randn(batch, planes, planes + 1, device=device)
        images = colours[..., :-1] @ (images.reshape([batch, planes, -1]) * (1 + self.p)) + colours[..., -1:]
        images = images.reshape([batch, planes, height, width])
        return images + self.noise if self.noise else images
