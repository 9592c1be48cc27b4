"""ccache, which keeps compiled objects. Its own settings, such as `remote_storage` and `max_size`, are the user's."""

from __future__ import annotations

import os
from pathlib import Path

from fusedops.toolchain import cache, conda


def program() -> Path:
    return conda.prefix_with("ccache", "ccache>=4.10,<5") / "bin" / "ccache"


def objects_folder() -> Path:
    return cache.cache_root() / "objects"


def variables(compiler_identity: str) -> dict[str, str]:
    """For commands with -MD whose paths are relative, so that another checkout or machine has the same ones."""
    # With CCACHE_DIR set, ccache would look for its configuration only there.
    settings = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    files = [Path.home() / ".ccache" / "ccache.conf", settings / "ccache" / "ccache.conf"]
    own = {"CCACHE_DIR": str(objects_folder()), "CCACHE_CONFIGPATH": str(next(filter(Path.is_file, files), files[-1]))}
    return {
        **({} if "CCACHE_DIR" in os.environ else own),
        **{name: value for name, value in os.environ.items() if name.startswith("CCACHE_")},
        "CCACHE_COMPILERCHECK": f"string:{compiler_identity}",
        "CCACHE_DEPEND": "1",  # The headers are learned from the compiler, so nothing is preprocessed twice.
        "CCACHE_NOHASHDIR": "1",
        "CCACHE_SLOPPINESS": "locale",
        **dict.fromkeys(("CCACHE_BASEDIR", "CCACHE_COMPILER", "CCACHE_PREFIX"), ""),
    }
