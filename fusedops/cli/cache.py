"""Show the size of the builder's cache, or clear it. Whatever is cleared is fetched or built again when needed."""

from __future__ import annotations

import argparse

from fusedops.builder import storage
from fusedops.toolchain import cache

_MEANINGS = {
    storage.TOOLS: "compilers and Python packages for building",
    "libraries": "such as OpenBLAS, which a module that was built without a wheel loads from here",
    "objects": "compiled files, which ccache bounds",
    "wheels": "finished builds",
    "logs": "of failed builds, and the folders of running ones",
}


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="fusedops cache", description=__doc__)
    parser.add_argument(
        "--clear",
        nargs="*",
        choices=_MEANINGS,
        type=str.lower,
        metavar="PART",
        help=f"{', '.join(_MEANINGS)}, or else all but the libraries",
    )
    cleared = parser.parse_args(arguments).clear
    root = cache.cache_root()
    for entry in storage.entries():
        if cleared is not None and storage.part_of(entry) in (cleared or set(_MEANINGS) - {"libraries"}):
            storage.remove(entry)
    sizes = dict.fromkeys(_MEANINGS, 0)
    for entry in storage.entries():
        sizes[storage.part_of(entry)] += storage.size_of(entry)
    print(root)
    for part, meaning in _MEANINGS.items():
        print(f"{part:8}{sizes[part] / 1e6:8,.0f} MB  {meaning}")
    print(f"{'in all':8}{sum(sizes.values()) / 1e6:8,.0f} MB")
    return 0
