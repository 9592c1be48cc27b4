"""A network as it was when a call began. Steps, and the author's methods too, run on this in place of the modules.

A twin has no hooks, and nothing that the program does later can change it. So a call can be computed again on other
tensors, such as copies, and the program cannot see that.
"""

from __future__ import annotations

from typing import Any, Callable, Iterator, NamedTuple

from torch import Tensor

from fusedops.networks import flow, log, modes
from fusedops.networks.methods import AsWritten, Method


class Layout(NamedTuple):
    """A module without its tensors."""

    form: str
    method: Method
    function: Callable[..., Any]  # Its `forward`, as the author wrote it.
    settings: dict[str, Any]  # Its other attributes.
    tensors: list[str]  # Their names. A call's inputs have them in this order, and then the children's.
    children: dict[str, Layout]

    def tensor_names(self) -> Iterator[str]:
        yield from self.tensors
        for child in self.children.values():
            yield from child.tensor_names()


class Twin:
    def __init__(self, layout: Layout, tensors: Iterator[Tensor], is_in_chain: bool = False) -> None:
        self._layout, self._is_in_chain = layout, is_in_chain
        # A list of layers is only the way to them.
        is_chain = layout.method.is_chain or (is_in_chain and layout.form == "container")
        attributes = vars(self)
        attributes.update(layout.settings)
        attributes.update(zip(layout.tensors, tensors))
        for name, child in layout.children.items():
            attributes[name] = Twin(child, tensors, is_chain)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        layout, mode = self._layout, modes.current()
        if mode.is_fused and layout.method.step is not None:
            result = layout.method.step(self, *arguments, **options)
            if not isinstance(result, AsWritten):
                if self._is_in_chain:
                    log.note(layout.function, "is fused with its neighbours")
                    return result
                return flow.finish(result)
            if layout.form != "sequence":
                log.note(layout.function, f"runs as written: {result}")
        drawing = layout.method.drawing
        function = layout.function if drawing is None else drawing(layout.function, mode.draws)
        return flow.finish(function(self, *flow.finish(arguments), **options))

    def __iter__(self) -> Iterator[Twin]:
        return (getattr(self, name) for name in self._layout.children)

    def __len__(self) -> int:
        return len(self._layout.children)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]


def form_of(twin: Any) -> str | None:
    return twin._layout.form if isinstance(twin, Twin) else None


def function_of(twin: Twin) -> Any:
    return twin._layout.function
