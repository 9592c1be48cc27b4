"""The .pth file that activates the drop-in for a whole environment."""

from __future__ import annotations

import os
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

from fusedops._files import replacing
from fusedops.dropin import STARTUP_FOLDER

_NAME = "fusedops-dropin.pth"

# site runs a line that starts with "import". It names no path, and does nothing once fusedops is uninstalled.
_CODE = "try:\n from fusedops.dropin import install_hooks\nexcept ImportError:\n pass\nelse:\n install_hooks()"
CONTENT = f"# Written by `fusedops enable`; `fusedops disable` removes it.\nimport sys; exec({_CODE!r}, {{}})\n"


def _site_folders() -> list[Path]:
    """Those that Python reads, the usual one first. On Debian, sysconfig may name one that it does not read."""
    usual = Path(sysconfig.get_path("purelib"))
    return sorted(map(Path, site.getsitepackages()), key=lambda folder: folder != usual)


def path(user: bool) -> Path:
    return (Path(site.getusersitepackages()) if user else _site_folders()[0]) / _NAME


def existing() -> list[Path]:
    """The files of this environment. A virtual one may also read its base's, which are not its own."""
    folders = {Path(sysconfig.get_path("purelib")), path(False).parent, path(bool(site.ENABLE_USER_SITE)).parent}
    return sorted(folder / _NAME for folder in folders if (folder / _NAME).is_file())


def write(file: Path) -> None:
    try:
        with replacing(file) as partial:
            partial.write_text(CONTENT, encoding="ascii")
            partial.chmod(0o644)  # Every user of the environment reads it, whatever our umask is.
    except PermissionError:  # Windows replaces no file that a starting process has open.
        if not file.is_file() or file.read_text(encoding="ascii") != CONTENT:
            raise


def activates_new_processes() -> bool:
    entries = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != STARTUP_FOLDER]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(entries)}
    check = "import sys; sys.exit('fusedops.dropin' not in sys.modules)"
    return (
        subprocess.run([sys.executable, "-c", check], env=variables, capture_output=True, check=False).returncode == 0
    )
