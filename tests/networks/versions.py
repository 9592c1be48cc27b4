"""Reads versions.txt, which says what the repositories' methods are. tests/upstream holds it to their checkouts."""

import ast
from pathlib import Path
from typing import NamedTuple

from fusedops.networks.digests import digest


class Version(NamedTuple):
    family: str
    name: str
    digest: str
    repository: str
    parameters: str


def recorded():
    lines = Path(__file__).with_name("versions.txt").read_text(encoding="utf-8").splitlines()
    return [Version(*line.split()) for line in lines if not line.startswith("#")]


def within(tree):
    """The name, digest and parameters of each of a module's functions and methods."""
    for node in tree.body:
        members, prefix = (node.body, f"{node.name}.") if isinstance(node, ast.ClassDef) else ([node], "")
        for member in members:
            if isinstance(member, ast.FunctionDef):
                yield prefix + member.name, digest(member), ",".join(each.arg for each in member.args.args)
