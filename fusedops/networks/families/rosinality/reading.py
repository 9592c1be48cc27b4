"""Decodes rosinality's next batch of training images while the GPU works on this one.

Its train.py gives the DataLoader no workers, and ends each iteration by waiting for the GPU, which then idles. Only
what draws no random number moves to a thread. A flip gives the same pixels before or after the conversion to a tensor,
so it stays with the program's thread, and the batches are those of the loader as written.
"""

from __future__ import annotations

import functools
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from types import FunctionType, SimpleNamespace
from typing import Any, Callable, Iterator

from torch import Tensor, nn
from torch.utils import data

from fusedops._wrapping import around
from fusedops.graphs import threads
from fusedops.networks import definitions, log, recognition
from fusedops.networks.steps import AsWritten

_TRANSFORM = ("Compose", "RandomHorizontalFlip", "ToTensor", "Normalize")  # torchvision's, and then its steps.
# Once an epoch has begun, these draw from no generator that the program can see.
_SAMPLERS = (data.SequentialSampler, data.RandomSampler, data.DistributedSampler)


def _parts(dataset: Any) -> list[Any]:
    """All that the known `__getitem__` reads."""
    return [dataset.env, dataset.resolution, dataset.transform, *getattr(dataset.transform, "transforms", ())]


class _Epoch(data.Dataset):  # type: ignore[type-arg]
    """Both the batch sampler and the data set of a loader. Each index comes with its image, not yet flipped."""

    def __init__(self, dataset: Any, batches: Any) -> None:
        self._dataset, self._batches, self._parts = dataset, batches, _parts(dataset)
        env, resolution, transform, self._flip, *others = self._parts
        unflipped = SimpleNamespace(env=env, resolution=resolution, transform=type(transform)(others))
        self._read = functools.partial(type(dataset).__getitem__, unflipped)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[tuple[int, Future[Tensor]]]]:
        with ThreadPoolExecutor(1, threads.OURS) as thread:
            queued: list[Any] = []
            for batch in self._batches:
                queued.append([(index, thread.submit(self._read, index)) for index in batch])
                if len(queued) > 1:
                    yield queued.pop(0)
            yield from queued

    def __getitem__(self, item: tuple[int, Future[Tensor]]) -> Any:
        index, image = item
        return self._flip(image.result()) if _parts(self._dataset) == self._parts else self._dataset[index]


def _obstacle(loader: Any) -> str | None:
    dataset, batches = loader.dataset, loader.batch_sampler
    if type(loader) is not data.DataLoader or loader.num_workers or hasattr(dataset, "__getitems__"):
        return "its loader has workers, or another way to fetch a batch"
    sampler = batches.sampler if type(batches) is data.BatchSampler else None
    if type(sampler) not in _SAMPLERS or getattr(sampler, "generator", None) is not None:
        return "its sampler is unknown, or has the program's own generator"
    steps, known = _parts(dataset)[2:], sys.modules.get("torchvision.transforms")
    is_known = list(map(type, steps)) == [getattr(known, name, None) for name in _TRANSFORM]
    if not is_known or recognition.are_observed([step for step in steps if isinstance(step, nn.Module)]):
        return "its transform is not that of train.py"
    return recognition.switched_off(is_training=True)


def _reading_ahead(loader: Any) -> Any:
    """Another loader with the same batches, or else this one."""
    read = getattr(type(loader.dataset), "__getitem__", None)
    method = definitions.method_of(read)
    if not isinstance(read, FunctionType) or method is None or method.label != "rosinality.MultiResolutionDataset":
        return loader
    called = recognition.recognise(read, ())
    obstacle = called.reason if isinstance(called, AsWritten) else _obstacle(loader)
    log.note(read, f"runs as written: {obstacle}" if obstacle else "reads a batch ahead")
    if obstacle:
        return loader
    epoch = _Epoch(loader.dataset, loader.batch_sampler)
    kept = {name: getattr(loader, name) for name in ("collate_fn", "pin_memory", "generator")}
    return data.DataLoader(epoch, batch_sampler=epoch, **kept)


def _begin_epoch(as_written: Callable[[Any], Any], loader: Any) -> Any:
    return as_written(_reading_ahead(loader))


def start() -> None:
    around(data.DataLoader, "__iter__", _begin_epoch)
