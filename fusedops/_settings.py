"""The environment variables that users set, and `as_written`. docs/reference.md describes each.

A variable is read each time that it matters, so a notebook may set it in any cell. The drop-in's start-up hook imports
this module in every process, so it imports nothing that Python has not loaded already.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

ON = ("1", "true", "yes", "on")
OFF = ("0", "false", "no", "off")


class SettingError(ValueError):
    pass


class Variable:
    def __init__(self, name: str) -> None:
        self.name = name

    def text(self) -> str:
        return os.environ.get(self.name, "")

    def words(self) -> list[str]:
        """In lower case. Commas, semicolons and white space separate them."""
        return self.text().lower().replace(",", " ").replace(";", " ").split()


class Switch(Variable):
    def __init__(self, name: str, default: bool) -> None:
        super().__init__(name)
        self.default = default

    def is_on(self) -> bool:
        word = self.text().strip().lower()
        if not word:
            return self.default
        if word not in ON and word not in OFF:
            raise SettingError(
                f"{self.name} is {self.text()!r}. Set it to {', '.join(ON)} to turn it on, "
                f"or to {', '.join(OFF)} to turn it off."
            )
        return word in ON


ACCELERATE = Switch("FUSEDOPS_ACCELERATE", True)
ACCELERATE_TRAINING = Switch("FUSEDOPS_ACCELERATE_TRAINING", True)
CHECKS = Switch("FUSEDOPS_CHECKS", True)
GRAPHS = Switch("FUSEDOPS_GRAPHS", True)
KEEP_TF32 = Switch("FUSEDOPS_KEEP_TF32", False)
LEAN_HEADERS = Switch("FUSEDOPS_LEAN_HEADERS", True)
LOG = Switch("FUSEDOPS_LOG", False)
PURE = Switch("FUSEDOPS_PURE", False)
QUIET = Switch("FUSEDOPS_QUIET", False)
STRICT = Switch("FUSEDOPS_STRICT", False)
SWITCHES = (ACCELERATE, ACCELERATE_TRAINING, CHECKS, GRAPHS, KEEP_TF32, LEAN_HEADERS, LOG, PURE, QUIET, STRICT)

CACHE = Variable("FUSEDOPS_CACHE")
DEBIAN_MIRROR = Variable("FUSEDOPS_DEBIAN_MIRROR")
NO_CURES = Variable("FUSEDOPS_NO_CURES")
NO_REPAIRS = Variable("FUSEDOPS_NO_REPAIRS")
TRUST = Variable("FUSEDOPS_TRUST")


def check_switches() -> None:
    """Raise now for a mistyped switch, which might otherwise be read an hour into a run, or never."""
    for switch in SWITCHES:
        switch.is_on()


def switched_off(variable: Variable) -> list[str]:
    """The names of repairs or cures. A switch's word for "on" stands for `all`, and its word for "off" for none."""
    return ["all" if word in ON else word for word in variable.words() if word not in OFF]


_open_blocks: list[as_written] = []  # Appending and removing are atomic, so threads need no lock.


class as_written:
    """Within `with fusedops.as_written():`, networks run as their authors wrote them, in every thread.

    Their ops are still fusedops' kernels. CUDA graphs are kept, and are used again when the last such block ends.
    """

    def __enter__(self) -> None:
        _open_blocks.append(self)

    def __exit__(self, *_: Any) -> None:
        _open_blocks.remove(self)


def why_not_accelerated(is_training: bool = False) -> str | None:
    if _open_blocks:
        return "the program is within fusedops.as_written()"
    for switch in (ACCELERATE, ACCELERATE_TRAINING) if is_training else (ACCELERATE,):
        if not switch.is_on():
            return f"{switch.name} is off"
    return None
