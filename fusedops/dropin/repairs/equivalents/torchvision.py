"""Removed from torchvision."""

from __future__ import annotations

from typing import Any

from torchvision import models, transforms


class _WithoutAntialiasing:
    """They antialiased Pillow's images and not tensors, which is what None still means."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"antialias": None, **kwargs})

    def __reduce_ex__(self, _: Any) -> Any:
        """As torchvision's own class, so that the pickle loads without fusedops."""
        kind = type(self).__bases__[-1] if type(self).__module__ == __name__ else type(self)
        return object.__new__, (kind,), vars(self)


class Scale(_WithoutAntialiasing, transforms.Resize):  # type: ignore[misc]
    pass


class RandomSizedCrop(_WithoutAntialiasing, transforms.RandomResizedCrop):  # type: ignore[misc]
    pass


def _urls(*patterns: str) -> dict[str, str]:
    """Where each model's first ImageNet weights are, which is what `pretrained=True` used to load."""
    weights = {name: models.get_model_weights(name).__members__ for name in models.list_models(models)}
    return {name: found["IMAGENET1K_V1"].url for name, found in weights.items() if name.startswith(patterns)}


ALEXNET_URLS = _urls("alexnet")
DENSENET_URLS = _urls("densenet")
INCEPTION_URLS = {"inception_v3_google": _urls("inception")["inception_v3"]}
RESNET_URLS = _urls("resnet", "resnext", "wide_resnet")
VGG_URLS = _urls("vgg")
