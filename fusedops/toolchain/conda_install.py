"""usage: conda_install.py PREFIX SPEC...

conda.py runs this script in a process of its own, which has py-rattler on its path.
"""

from __future__ import annotations

import asyncio
import importlib
import os
import sys


async def install(prefix: str, specs: list[str]) -> None:
    rattler = importlib.import_module("rattler")
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    print(f"    {len(records)} packages, {sum(record.size or 0 for record in records) / 1e6:.0f} MB", flush=True)
    await rattler.install(records, target_prefix=prefix, show_progress=sys.stdout.isatty())


if __name__ == "__main__":
    status = 0
    try:
        asyncio.run(install(sys.argv[1], sys.argv[2:]))
    except Exception as error:
        print(f"fusedops: conda-forge did not supply the packages: {error}", file=sys.stderr, flush=True)
        status = 1
    os._exit(status)  # rattler's threads can crash an interpreter that shuts down in the ordinary way.
