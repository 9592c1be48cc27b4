"""Builds the one request that standard input describes, for a program under `fusedops run --build`."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

from fusedops.builder import environment, packing, requests, workshop
from fusedops.builder.home import Home
from fusedops.prebuilt import Offer, Request, installed
from fusedops.toolchain import cache
from fusedops.toolchain.commands import step


def main() -> None:
    name, sources, options = json.load(sys.stdin)
    request, home = Request(name, list(map(Path, sources)), options), Path(os.environ[installed.ON_DEMAND])
    (home / installed.FOLDER).mkdir(parents=True, exist_ok=True)
    with cache.locked(home / f"{name}.lock"):
        __import__("torch")  # The comparison asks it for its version.
        if isinstance(installed.answer(request), Offer):  # Another rank has built it meanwhile.
            return
        target = environment.examine(sys.executable)
        wanted = environment.choose_architectures(None, target)
        with step(f"Building {name}"), workshop.opened(name, Home.of(target), wanted) as shop:
            requests.build(shop, request, shop.folder / "done", cwd=os.getcwd())
            root = packing.unpack(shop, next((shop.folder / "done").iterdir()))
            # The folder appears whole or not at all. Its name differs for each torch and set of GPUs.
            built = next((root / installed.FOLDER).iterdir())
            for libraries in root.glob("*.libs"):
                libraries.replace(home / libraries.name)
            built.replace(home / installed.FOLDER / f"{built.name}-{shop.folder.name}")


if __name__ == "__main__":
    main()
