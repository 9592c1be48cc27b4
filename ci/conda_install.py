"""usage: conda_install.py PREFIX SPEC...

Installs conda-forge packages into a folder, with no conda and no root. Runs in the environment that has py-rattler.
"""

import asyncio
import sys

import rattler


async def install(prefix: str, specs: list[str]) -> None:
    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    print(f"    {len(records)} packages, {sum(record.size or 0 for record in records) / 1e6:.0f} MB", flush=True)
    await rattler.install(records, target_prefix=prefix, show_progress=sys.stdout.isatty())


if __name__ == "__main__":
    try:
        asyncio.run(install(sys.argv[1], sys.argv[2:]))
    except Exception as error:
        sys.exit(
            f"fusedops: conda-forge did not supply the packages: {error}\nTo fix it: check the network, and rerun."
        )
