"""Where the user's conda gets conda-forge, and through which proxy. Their conda or micromamba reads its own files."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

_PROGRAMS = ("conda", "micromamba", "mamba")


def users_program() -> str | None:
    """In a shell where it is not active, conda's list of environments shows where it is."""
    listing = Path.home() / ".conda" / "environments.txt"
    prefixes = listing.read_text("utf-8", "replace").splitlines() if listing.is_file() else []
    named = [os.environ.get("CONDA_EXE"), os.environ.get("MAMBA_EXE"), *_PROGRAMS]
    candidates = [*filter(None, named), *(os.path.join(prefix, "bin", "conda") for prefix in prefixes)]
    return next(filter(None, map(shutil.which, candidates)), None)


def read(program: str) -> dict[str, Any]:
    question = ["--show"] if Path(program).stem == "conda" else ["list"]
    answer = subprocess.run([program, "config", *question, "--json"], capture_output=True, check=False)
    return dict(json.loads(answer.stdout) or {}) if answer.returncode == 0 else {}


def _url(server: Any) -> str:
    """conda gives a server in parts."""
    if not isinstance(server, dict):
        return str(server or "").rstrip("/")
    login = f"{server['auth']}@" if server.get("auth") else ""
    token = f"/t/{server['token']}" if server.get("token") else ""
    return f"{server['scheme']}://{login}{server['location']}{token}".rstrip("/")


def channel(settings: dict[str, Any]) -> str:
    """`mirrored_channels` comes last, since Miniforge sets it for everyone, to the public servers."""
    listed = [url for url in map(_url, settings.get("channels") or ()) if url.endswith("/conda-forge")]
    servers = (settings.get("custom_channels") or {}).get("conda-forge"), settings.get("channel_alias")
    mirrors = (settings.get("mirrored_channels") or {}).get("conda-forge") or ()
    return [*listed, *(f"{_url(server)}/conda-forge" for server in servers if server), *mirrors, "conda-forge"][0]


def network_variables(settings: dict[str, Any]) -> dict[str, str]:
    """rattler takes proxies and certificates from these."""
    proxies = {f"{scheme.upper()}_PROXY": url for scheme, url in (settings.get("proxy_servers") or {}).items() if url}
    bundles = settings.get("ssl_verify"), os.environ.get("REQUESTS_CA_BUNDLE"), os.environ.get("CURL_CA_BUNDLE")
    files = [bundle for bundle in bundles if isinstance(bundle, str) and os.path.isfile(bundle)]
    return {**proxies, **({"SSL_CERT_FILE": files[0]} if files else {})}
