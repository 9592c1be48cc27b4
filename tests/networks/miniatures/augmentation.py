import torch
from torch import nn

import fusedops
from tests.networks.miniatures import operations

upfirdn2d, grid_sample_gradfix = operations, fusedops


class AugmentPipe(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("p", torch.ones(()))
        self.register_buffer("Hz_geom", fusedops.setup_filter(torch.rand(8)))
        vars(self).update(imgfilter=0, noise=0, cutout=0)

    def forward(self, images, debug_percentile=None):
        (batch, planes, height, width), device = images.shape, images.device
        sides = (torch.rand(4, device=device) * 5).int()
        images = torch.nn.functional.pad(images, list(sides), "reflect")
        images = upfirdn2d.upsample2d(images, self.Hz_geom, up=2)
        theta = torch.eye(2, 3, device=device) + self.p * torch.randn(batch, 2, 3, device=device) / images.shape[3]
        grid = torch.nn.functional.affine_grid(theta, [batch, planes, 2 * height + 4, 2 * width + 4], False)
        images = grid_sample_gradfix.grid_sample(images, grid)
        images = upfirdn2d.downsample2d(images, self.Hz_geom, down=2, padding=-2, flip_filter=True)
        colours = torch.randn(batch, planes, planes + 1, device=device)
        images = colours[..., :-1] @ images.reshape([batch, planes, -1]) + colours[..., -1:]
        images = images.reshape([batch, planes, height, width])
        return images + self.noise if self.noise else images
