"""A tensor that takes its indices from any device."""

from __future__ import annotations

from typing import Any

import torch


class Table(torch.Tensor):
    __torch_function__: Any = torch._C._disabled_torch_function_impl  # Whatever is computed from it is a plain tensor.

    def __getitem__(self, index: Any) -> torch.Tensor:
        return super().__getitem__(index.to(self.device) if isinstance(index, torch.Tensor) else index)
