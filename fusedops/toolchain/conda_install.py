"""usage: conda_install.py PREFIX [--platform=win-64] SPEC...

conda.py runs this script in a process of its own, which has py-rattler on its path.
"""

from __future__ import annotations

import asyncio
import importlib
import os
import sys
from typing import Any


def user_settings() -> dict[str, Any]:
    """The user's conda configuration. Later files win, and then the variables."""
    roots = [os.environ.get(name, "") for name in ("CONDA_ROOT", "MAMBA_ROOT_PREFIX")]
    folders = [
        "/etc/conda",
        *filter(None, roots),
        "~/.config/conda",
        "~/.conda",
        "~",
        os.environ.get("CONDA_PREFIX", "~"),
    ]
    files = [os.path.join(folder, name) for folder in folders for name in (".condarc", "condarc", ".mambarc")]
    settings: dict[str, Any] = {}
    for file in filter(os.path.isfile, map(os.path.expanduser, [*files, os.environ.get("CONDARC", "")])):
        with open(file, "rb") as stream:
            settings.update(importlib.import_module("yaml").safe_load(stream) or {})
    if os.environ.get("CONDA_CHANNEL_ALIAS"):
        settings["channel_alias"] = os.environ["CONDA_CHANNEL_ALIAS"]
    return settings


def channel(settings: dict[str, Any]) -> str:
    """Where the user's conda would get conda-forge."""
    mirrors = (settings.get("mirrored_channels") or {}).get("conda-forge") or []
    listed = [str(url).rstrip("/") for url in settings.get("channels") or ()]
    server = (settings.get("custom_channels") or {}).get("conda-forge") or settings.get("channel_alias")
    found = [*mirrors, *(url for url in listed if url.endswith("/conda-forge"))]
    return str(found[0] if found else f"{server.rstrip('/')}/conda-forge" if server else "conda-forge")


def network_variables(settings: dict[str, Any]) -> dict[str, str]:
    """rattler takes proxies and certificates from these."""
    proxies = {f"{scheme.upper()}_PROXY": url for scheme, url in (settings.get("proxy_servers") or {}).items() if url}
    bundle = settings.get("ssl_verify")
    return {**proxies, **({"SSL_CERT_FILE": bundle} if isinstance(bundle, str) and os.path.isfile(bundle) else {})}


async def install(prefix: str, specs: list[str]) -> None:
    settings = user_settings()
    os.environ.update(network_variables(settings))
    rattler = importlib.import_module("rattler")
    system, solving, linking = rattler.VirtualPackage.detect(), {}, {}
    if specs[0] == "--platform=win-64":
        windows = rattler.PackageName("__win"), rattler.Version("10"), rattler.BuildString("0")
        specs, system = specs[1:], [rattler.GenericVirtualPackage(*windows)]
        solving, linking = {"platforms": ["win-64", "noarch"]}, {"platform": rattler.Platform("win-64")}
    records = await rattler.solve([channel(settings)], specs, virtual_packages=system, **solving)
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
