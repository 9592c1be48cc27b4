"""A tiny network with the calling convention of NVIDIA's Inception and VGG, whose weights the tests do not fetch."""

import pickle

import torch


class Detector(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = torch.nn.Conv2d(3, 4, 3).requires_grad_(False)

    def forward(self, x, return_features: bool = False, resize_images: bool = True, return_lpips: bool = False):
        features = self.convolution(x.float() / 255).tanh()
        return torch.nn.functional.adaptive_avg_pool2d(features, [2, 2]).flatten(1)


def save(files):
    for file in files:
        if file.endswith(".pt"):
            torch.jit.script(Detector()).save(file)
        else:
            with open(file, "wb") as stream:
                pickle.dump(Detector(), stream)
