"""The .pth file that activates the drop-in for a whole environment."""

from __future__ import annotations

import site
import sysconfig
from pathlib import Path

_NAME = "fusedops-dropin.pth"

# site runs a line that starts with "import". It names no path, and does nothing once fusedops is uninstalled.
_CODE = "try:\n from fusedops.dropin import install_hooks\nexcept ImportError:\n pass\nelse:\n install_hooks()"
CONTENT = f"# Written by `fusedops enable`; `fusedops disable` removes it.\nimport sys; exec({_CODE!r}, {{}})\n"


def path(user: bool) -> Path:
    return Path(site.getusersitepackages() if user else sysconfig.get_path("purelib"), _NAME)


def existing() -> list[Path]:
    """The files that this Python reads."""
    return [file for file in {path(False), path(bool(site.ENABLE_USER_SITE))} if file.is_file()]
