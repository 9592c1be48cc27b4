"""usage: conda_install.py PREFIX [--platform=win-64] SPEC...

conda.py runs this script in a process of its own, which has py-rattler on its path.
"""

from __future__ import annotations

import asyncio
import importlib
import os
import sys


async def install(prefix: str, specs: list[str]) -> None:
    rattler = importlib.import_module("rattler")
    system, solving, linking = rattler.VirtualPackage.detect(), {}, {}
    if specs[0] == "--platform=win-64":
        windows = rattler.PackageName("__win"), rattler.Version("10"), rattler.BuildString("0")
        specs, system = specs[1:], [rattler.GenericVirtualPackage(*windows)]
        solving, linking = {"platforms": ["win-64", "noarch"]}, {"platform": rattler.Platform("win-64")}
    records = await rattler.solve([os.environ["FUSEDOPS_CHANNEL"]], specs, virtual_packages=system, **solving)
    print(f"    {len(records)} packages, {sum(record.size or 0 for record in records) / 1e6:.0f} MB", flush=True)
    await rattler.install(records, target_prefix=prefix, show_progress=sys.stdout.isatty(), **linking)


if __name__ == "__main__":
    status = 0
    try:
        asyncio.run(install(sys.argv[1], sys.argv[2:]))
    except Exception as error:
        print(f"fusedops: conda-forge did not supply the packages: {error}", file=sys.stderr, flush=True)
        status = 1
    os._exit(status)  # rattler's threads can crash an interpreter that shuts down in the ordinary way.
