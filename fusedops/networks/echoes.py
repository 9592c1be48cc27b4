"""Arguments that a fork's own `forward` returns as they are, as most do with their latents.

The program must get its own tensor back, with its place in autograd's graph. So no route sees it as a result.
"""

from __future__ import annotations

import dataclasses
from typing import Any, Sequence

from torch import Tensor

from fusedops.graphs.nested import mapped


@dataclasses.dataclass(frozen=True)
class _Echo:
    index: int


def taken_out(result: Any, arguments: Sequence[Tensor]) -> Any:
    echoes = {id(tensor): _Echo(index) for index, tensor in enumerate(arguments)}
    return mapped(result, lambda tensor: echoes.get(id(tensor), tensor))


def put_back(result: Any, arguments: Sequence[Tensor]) -> Any:
    return mapped(result, lambda echo: arguments[echo.index], _Echo)
