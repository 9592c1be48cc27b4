"""The tables of all the families, as one."""

from __future__ import annotations

import functools
import importlib

from fusedops.networks import families, wiring
from fusedops.networks.draws import with_globals
from fusedops.networks.methods import Family, Method


def _for_forks(row: Method) -> Method:
    """Without what the row assumes of its own versions' code and arguments."""
    return row._replace(
        is_fork=True,
        entry=None,
        on_discovery=None,
        drawing=lambda function, _: with_globals(function, random=wiring.NoRandom()),
        weight_switch=row.weight_switch and row.weight_switch._replace(is_harmless=lambda *_: False),
    )


class Catalogue:
    def __init__(self) -> None:
        self.families: dict[str, Family] = {
            name: importlib.import_module(f"{families.__name__}.{name}.table").FAMILY for name in families.SIGNS
        }
        self.methods: dict[tuple[str, str], Method] = {}  # By name and digest.
        self.with_spellings: list[Method] = []
        self.for_forks: dict[tuple[str, str], Method] = {}  # By family and name.
        for name, family in self.families.items():
            for row in family.methods:
                labelled = row._replace(label=f"{name}.{row.name.partition('.')[0]}")
                self.methods.update({(row.name, digest): labelled for digest in row.versions})
                self.with_spellings += [labelled] if row.spellings else []
                if row.is_open_to_forks:
                    self.for_forks[name, row.name] = _for_forks(labelled)
        rows = [row for family in self.families.values() for row in family.methods]
        self.names = {row.name for row in rows}
        self.entries = {row.name for row in rows if row.is_entry}
        self.chains = {row.name for row in rows if row.is_chain}
        self.entry_functions = {name for name in self.entries if "." not in name}
        self.decorators = {name for family in self.families.values() for name in family.decorators}


@functools.lru_cache(maxsize=None)
def load() -> Catalogue:
    """It is not made at import, since the families import the engine."""
    return Catalogue()
