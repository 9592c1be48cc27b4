"""The multi-tensor cases: the parameters of a large model, and of one with many small tensors."""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from fusedops._compat import TORCH_VERSION

_ADAM = (1e-4, 0.9, 0.999, 1e-8, 10)


class _Recipe(NamedTuple):
    lists: int
    passes: int  # Compulsory, over the parameters' bytes.
    rest: Callable[[Tensor], tuple[object, ...]]  # amp_C's arguments after the lists, given a 1 on the device.


_RECIPES = {
    "multi_tensor_adam": _Recipe(4, 7, lambda one: (*_ADAM, 1, 1, 0.01)),
    "multi_tensor_sgd": _Recipe(3, 5, lambda one: (0.01, 0.9, 0.0, 1e-4, False, False, False, 1.0)),
    "multi_tensor_l2norm": _Recipe(1, 1, lambda one: (False,)),
    "multi_tensor_scale": _Recipe(2, 2, lambda one: (0.5,)),
    "multi_tensor_lamb": _Recipe(4, 10, lambda one: (*_ADAM, 1, 0.01, 1, 1, one, 1.0, False)),
    "FusedAdam": _Recipe(2, 7, lambda one: ()),  # The optimizer's whole step(), with its Python.
}


def _trained(lists: list[list[Tensor]]) -> list[Tensor]:
    parameters: list[Tensor] = [torch.nn.Parameter(p) for p in lists[1]]
    for p, gradient in zip(parameters, lists[0]):
        p.grad = gradient
    return parameters


class ListCase(NamedTuple):
    """Has the methods of `Case`. Its op takes the positional arguments of amp_C's, or is an optimizer's class."""

    op: str
    model: str
    shapes: tuple[tuple[int, ...], ...]
    host_bound: bool = False
    group: str = ""

    @property
    def name(self) -> str:
        return f"{self.op} fp32 {self.model}"

    def shrunk(self) -> ListCase:
        return self._replace(shapes=self.shapes[1:9])

    def arguments(self, device: torch.device) -> dict[str, Any]:
        count = _RECIPES[self.op].lists
        return {"lists": [[torch.rand(shape, device=device) for shape in self.shapes] for _ in range(count)]}

    def call(self, op: Callable[..., Any], arguments: dict[str, Any]) -> Callable[[], object]:
        lists = arguments["lists"]
        if self.op == "FusedAdam":
            step: Callable[[], object] = op(_trained(lists), lr=1e-4, weight_decay=0.01).step
            return step
        one = lists[0][0].new_ones(1)
        return functools.partial(op, 65536, one.int() - 1, lists, *_RECIPES[self.op].rest(one))

    def compulsory_bytes(self, op: Callable[..., Any], arguments: dict[str, Any]) -> int:
        return _RECIPES[self.op].passes * sum(p.numel() * p.element_size() for p in arguments["lists"][0])


def _stepping(optimizer: Callable[..., Any], **options: float) -> Callable[..., Any]:
    made: list[Any] = []

    def step(_: int, flag: Tensor, lists: list[list[Tensor]], *rest: object) -> None:
        if not made:
            made.append(optimizer(_trained(lists), lr=1e-4, weight_decay=0.01, fused=True, **options))
        made[0].step()

    return step


def torch_op(case: ListCase) -> Callable[..., Any] | None:
    """torch's own fused form of the op, where it has one."""
    if TORCH_VERSION < (2, 4):
        return None
    ops: dict[str, Callable[..., Any]] = {
        "multi_tensor_adam": _stepping(torch.optim.AdamW),
        "multi_tensor_sgd": _stepping(torch.optim.SGD, momentum=0.9),
        "multi_tensor_l2norm": lambda _, flag, lists, each: torch.stack(torch._foreach_norm(lists[0])).norm(),
        "multi_tensor_scale": lambda _, flag, lists, scale: torch._foreach_mul_(lists[1], -1.0),
        "FusedAdam": functools.partial(torch.optim.AdamW, fused=True),
    }
    return ops.get(case.op)


def _gpt2_medium() -> list[tuple[int, ...]]:
    width = 1024
    norm = [(width,)] * 2

    def linear(inputs: int, outputs: int) -> list[tuple[int, ...]]:
        return [(inputs * width, outputs * width), (outputs * width,)]

    block = [*norm, *linear(1, 3), *linear(1, 1), *norm, *linear(1, 4), *linear(4, 1)]
    return [(50257, width), (1024, width), *block * 24, *norm]


def _resnet50() -> list[tuple[int, ...]]:
    def convolution(inputs: int, outputs: int, side: int) -> list[tuple[int, ...]]:
        return [(outputs, inputs, side, side), (outputs,), (outputs,)]  # With its batch norm.

    shapes, channels = convolution(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        shapes += convolution(channels, 4 * width, 1)
        for _ in range(blocks):
            shapes += convolution(channels, width, 1) + convolution(width, width, 3) + convolution(width, 4 * width, 1)
            channels = 4 * width
    return [*shapes, (1000, channels), (1000,)]


def list_cases() -> list[ListCase]:
    models = {"GPT-2 medium": _gpt2_medium(), "ResNet-50": _resnet50()}
    return [ListCase(op, model, tuple(shapes)) for model, shapes in models.items() for op in _RECIPES]
