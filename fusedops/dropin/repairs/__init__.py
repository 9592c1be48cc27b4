"""Small fixes for what stops the known repositories on today's libraries. docs/drop-in.md has the table.

Nothing here happens until a repository with sources that we know is in use. Each repair then waits for its module.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
import warnings
from pathlib import Path
from types import ModuleType
from typing import Any, Callable, NamedTuple

from fusedops._versions import parse_version
from fusedops.dropin import imports
from fusedops.dropin.repairs import checkout, libraries

SWITCH = "FUSEDOPS_NO_REPAIRS"


class Repair(NamedTuple):
    name: str
    modules: tuple[str, ...]  # The last parts of their names. `needed` must be able to answer once one has run.
    apply: Callable[[ModuleType], Any]
    needed: Callable[[], bool]  # With the installed libraries. It may import them.
    sign: str  # A pattern in the Python files of a repository that runs into it, for `fusedops scan`.
    in_checkout: bool = False  # The modules are the repository's own, and not a library's.
    runs_first: bool = False  # Before the module instead of after it.


def _from(library: str, *version: int) -> Callable[[], bool]:
    def needed() -> bool:
        found = importlib.import_module(library).__version__
        return parse_version(found) >= version

    return needed


def _lacks_pkg_resources() -> bool:
    return "pkg_resources" not in sys.modules and importlib.util.find_spec("pkg_resources") is None


_CONV, _GRID = "conv2d_gradfix", "grid_sample_gradfix"
# fmt: off
REPAIRS = (
    Repair("conv2d-gradfix", (_CONV,), checkout.replace_convolutions, _from("torch", 1, 11),
           r"def no_weight_gradients\(", in_checkout=True),
    Repair("grid-sample-gradfix", (_GRID,), checkout.replace_grid_sample, _from("torch", 1, 10),
           r"class _GridSample2dForward\b", in_checkout=True),
    Repair("non-leaking", ("non_leaking",), checkout.replace_grid_sample, _from("torch", 1, 11),
           r"class GridSampleForward\b", in_checkout=True),
    Repair("pkg-resources", (_CONV, _GRID), checkout.lend_pkg_resources, _lacks_pkg_resources,
           r"from pkg_resources import parse_version", in_checkout=True, runs_first=True),
    Repair("sampler", ("torch_utils.misc",), checkout.tolerate_sampler_argument, _from("torch", 2, 2),
           r"super\(\)\.__init__\(dataset\)", in_checkout=True),
    Repair("adam-betas", ("torch",), libraries.accept_integer_betas, _from("torch", 2, 6),
           r"betas\s*=\s*[\[(]0\s*,"),
    Repair("np-int", ("numpy",), libraries.restore_int, _from("numpy", 1, 24), r"\bnp\.int\b"),
    Repair("save-image-range", ("torchvision.utils",), libraries.accept_range, _from("torchvision", 0, 14),
           r"(?s)save_image\(.{0,300}?\brange="),
    Repair("local-rank", ("torch",), libraries.accept_local_rank, _from("torch", 1, 9), r"--local_rank"),
    Repair("accumulate", ("torch",), libraries.restore_accumulate, _from("torch", 2, 3),
           r"torch\._utils import _accumulate"),
    Repair("checkpoint-namespace", ("torch",), libraries.allow_namespace, _from("torch", 2, 6),
           r"""["']args["']: args\b"""),
    Repair("torch-six", (), checkout.lend_torch_six, _from("torch", 1, 9), r"torch\._six import"),
)
# fmt: on

_roots: list[Path] = []
_applied: set[tuple[str, str]] = set()


def enabled() -> list[Repair]:
    off = os.environ.get(SWITCH, "").replace(",", " ").split()
    names = [repair.name for repair in REPAIRS]
    for word in off:
        if word not in (*names, "all", "1", "0"):
            warnings.warn(f"{SWITCH} has {word!r}. Use all, or any of: {', '.join(names)}.", stacklevel=2)
    return [] if {"all", "1"} & set(off) else [repair for repair in REPAIRS if repair.name not in off]


def _apply(repair: Repair, module: ModuleType) -> Any:
    name = getattr(module, "__name__", "")
    if repair.in_checkout:
        folders = Path(getattr(module, "__file__", None) or "").absolute().parents
        return repair.apply(module) if any(root in folders for root in _roots) and repair.needed() else None
    if name in repair.modules and (repair.name, name) not in _applied and repair.needed():
        _applied.add((repair.name, name))
        repair.apply(module)
    return None


_CALLBACKS = {repair.name: functools.partial(_apply, repair) for repair in REPAIRS}


def run_first(name: str, module: ModuleType) -> Any:
    """For a repair whose trigger is not a checkout with known sources."""
    return next((repair.apply(module) for repair in enabled() if repair.name == name and repair.needed()), None)


def start(root: Path) -> None:
    """Begin repairing, for the checkout at `root` and for the libraries that it uses."""
    if any(known == root or known in root.parents for known in _roots):
        return
    _roots.append(root)
    for repair in enabled():
        for module in repair.modules:
            (imports.before if repair.runs_first else imports.after)(module, _CALLBACKS[repair.name])
