"""Removed from torchvision."""

from __future__ import annotations

from torchvision import models


def _urls(*patterns: str) -> dict[str, str]:
    """Where each model's first ImageNet weights are, which is what `pretrained=True` used to load."""
    weights = {name: models.get_model_weights(name).__members__ for name in models.list_models(models)}
    return {name: found["IMAGENET1K_V1"].url for name, found in weights.items() if name.startswith(patterns)}


ALEXNET_URLS = _urls("alexnet")
DENSENET_URLS = _urls("densenet")
INCEPTION_URLS = {"inception_v3_google": _urls("inception")["inception_v3"]}
RESNET_URLS = _urls("resnet", "resnext", "wide_resnet")
VGG_URLS = _urls("vgg")
