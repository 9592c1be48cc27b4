"""The families of networks. Each is a folder with a table.py, and shared/ has what several of them use.

The drop-in imports this module in every program that uses torch, so it imports nothing.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Container

# For each folder, its signs. A class is looked at only if it has one of these names, or its file has by then.
SIGNS = {
    "ncsnpp": ("NCSNpp", "NIN", "layerspp", "NCSNpp_48k", "NCSNpp_v2"),
    "rosinality": ("fused_leaky_relu", "MultiResolutionDataset"),
    "stylegan2": ("bias_act", "grid_sample_gradfix", "modulated_conv2d"),
    "stylegan3": ("filtered_lrelu",),
}


def suggested_by(class_name: str, module_globals: Container[str]) -> list[str]:
    return [
        family for family, signs in SIGNS.items() if any(sign == class_name or sign in module_globals for sign in signs)
    ]
