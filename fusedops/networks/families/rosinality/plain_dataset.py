"""A data set of encoded pictures, with the attributes of rosinality's."""

from __future__ import annotations

from typing import Callable, Mapping, Sequence

from torch import Tensor
from torch.utils import data


class MultiResolutionDataset(data.Dataset):  # type: ignore[type-arg]
    def __init__(
        self, pictures: Mapping[int, Sequence[Callable[[], object]]], transform: Callable[..., Tensor], resolution: int
    ) -> None:
        """For each resolution, `pictures` has the functions that decode them."""
        self.env, self.transform, self.resolution = pictures, transform, resolution

    def __len__(self) -> int:
        return len(self.env[self.resolution])

    def __getitem__(self, index: int) -> Tensor:
        return self.transform(self.env[self.resolution][index]())
