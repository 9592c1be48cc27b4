"""A loader that reads ahead gives the batches, and draws the random numbers, of the loader as written."""

import functools
import inspect
import io
import itertools
import threading

import numpy as np
import pytest
import torch
from torch.utils import data

from fusedops.graphs import threads
from fusedops.networks.families.rosinality import reading
from fusedops.networks.families.rosinality.plain_dataset import MultiResolutionDataset
from tests.helpers import RUN, python
from tests.networks.families import draw, latents, recordings

transforms = pytest.importorskip("torchvision.transforms")
Image = pytest.importorskip("PIL.Image")

COUNT = 11


def picture(seed, size):
    file = io.BytesIO()
    Image.fromarray(np.random.RandomState(seed).randint(0, 256, (size, size, 3), np.uint8)).save(file, "jpeg")
    return lambda: Image.open(io.BytesIO(file.getvalue()))


def faces():
    steps = [transforms.RandomHorizontalFlip(), transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.5] * 3, True)]
    files = {size: [picture(seed, size) for seed in range(COUNT)] for size in (4, 8)}
    return MultiResolutionDataset(files, transforms.Compose(steps), 8)


def is_reading():
    return any(thread.name.startswith(threads.OURS) for thread in threading.enumerate())


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr(data.DataLoader, "__iter__", inspect.unwrap(data.DataLoader.__iter__))
    return reading.start


def assert_same_epochs(start, make, reads_ahead, between=lambda *_: None):
    def epochs():
        torch.manual_seed(1)
        loader, seen, reading_at = make(faces()), [], []
        for _ in range(2):
            batches = iter(loader)
            seen.append(torch.tensor(len(batches)))
            for step, batch in enumerate(batches):
                seen += [batch, torch.tensor(batch.stride()), torch.rand(1)]
                reading_at.append(is_reading())
                between(loader.dataset, step)
        return seen, any(reading_at)

    want, _ = epochs()
    start()
    got, has_thread = epochs()
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert has_thread == reads_ahead
    assert not is_reading()


LOADERS = {
    "in order": lambda d: data.DataLoader(d, 4),
    "shuffled": lambda d: data.DataLoader(d, 4, sampler=data.RandomSampler(d), drop_last=True),
    "with replacement": lambda d: data.DataLoader(d, 4, sampler=data.RandomSampler(d, True, 70)),
    "for one rank": lambda d: data.DataLoader(d, 2, sampler=data.DistributedSampler(d, 2, 1)),
    "in one batch": lambda d: data.DataLoader(d, 64, collate_fn=functools.partial(torch.cat, dim=1)),
}
OTHER_LOADERS = {
    "with a generator": lambda d: data.DataLoader(d, 4, shuffle=True, generator=torch.Generator().manual_seed(3)),
    "with another sampler": lambda d: data.DataLoader(d, 4, sampler=data.SubsetRandomSampler(range(COUNT))),
    "without batches": lambda d: data.DataLoader(d, None),
    "of a subset": lambda d: data.DataLoader(data.Subset(d, range(7)), 4),
    "of a subclass": lambda d: type("Loader", (data.DataLoader,), {})(d, 4),
}


@pytest.mark.parametrize("name", [*LOADERS, *OTHER_LOADERS])
def test_the_batches_and_random_numbers_are_the_same(start, name):
    assert_same_epochs(start, {**LOADERS, **OTHER_LOADERS}[name], name in LOADERS)


EDITS = {
    "another step": lambda d: d.transform.transforms.insert(1, transforms.RandomCrop(6)),
    "a function": lambda d: setattr(d, "transform", transforms.functional.to_tensor),
    "a hook": lambda d: d.transform.transforms[0].register_forward_hook(lambda _, given, image: image.rotate(90)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_another_transform_runs_as_written(start, edit):
    assert_same_epochs(start, lambda dataset: (EDITS[edit](dataset), data.DataLoader(dataset, 4))[1], False)


def test_it_is_switched_off_with_the_rest_of_training(start, monkeypatch):
    monkeypatch.setenv("FUSEDOPS_ACCELERATE_TRAINING", "0")
    assert_same_epochs(start, LOADERS["shuffled"], False)


def test_a_change_to_the_data_set_reaches_the_very_next_batch(start):
    assert_same_epochs(start, LOADERS["in order"], True, lambda d, step: setattr(d, "resolution", 8 if step else 4))


def test_a_bad_picture_fails_its_own_batch_only(start):
    start()
    dataset = faces()
    dataset.env[8][5] = lambda: Image.open(io.BytesIO(b"not a picture"))
    batches = iter(data.DataLoader(dataset, 4))
    assert len(next(batches)) == 4
    with pytest.raises(Image.UnidentifiedImageError):
        next(batches)
    assert [len(batch) for batch in batches] == [3]


def test_an_epoch_may_be_empty_or_left_early(start):
    start()
    assert list(data.DataLoader(faces(), COUNT + 1, drop_last=True)) == []
    assert len(list(itertools.islice(data.DataLoader(faces(), 2), 2))) == 2
    assert not is_reading()


@pytest.mark.parametrize(("network", "reads_ahead"), [("rosinality", True), ("stylegan2", False)])
def test_the_drop_in_starts_it_for_that_family_alone(network, reads_ahead):
    program = f"""
from PIL import Image
from torch.utils import data
from torchvision.transforms import Compose, Normalize, RandomHorizontalFlip, ToTensor
import fusedops.networks.families.{network}.plain
from fusedops.networks.families.rosinality.plain_dataset import MultiResolutionDataset
transform = Compose([RandomHorizontalFlip(), ToTensor(), Normalize([0.5], [0.5])])
dataset = MultiResolutionDataset({{4: [lambda: Image.new("L", (4, 4))] * 3}}, transform, 4)
batches = iter(data.DataLoader(dataset, 2))
print(len(next(batches)))
"""
    result = python(*RUN, "-c", program, FUSEDOPS_LOG="1")
    assert (result.returncode, result.stdout) == (0, "2\n"), result.stderr
    assert ("reads a batch ahead" in result.stderr) == reads_ahead


@pytest.mark.gpu
def test_its_thread_does_not_keep_a_graph_from_being_captured(start, build):
    start()
    plain, fast = build(torch.device("cuda"))
    z, loader = latents(plain), data.DataLoader(faces(), 2, pin_memory=True)
    for batch in loader:
        draw(fast, z)
        assert batch.is_pinned()
        assert is_reading()
    assert recordings() > 0
