"""Reads versions.txt, which says what the repositories' methods are. tests/upstream holds it to their checkouts."""

import ast
from pathlib import Path
from typing import NamedTuple

from fusedops.networks import catalogue, variants
from fusedops.networks.digests import digest


class Version(NamedTuple):
    family: str
    name: str
    digest: str
    repository: str
    parameters: str
    normal_form: str = ""


def recorded():
    lines = Path(__file__).with_name("versions.txt").read_text(encoding="utf-8").splitlines()
    return [Version(*line.split()) for line in lines if not line.startswith("#")]


def _normal_form(name, definition):
    """Of a call that leaves a version's own options alone."""
    words = [word for row in catalogue.load().with_spellings if row.name == name for word in ("", *row.spellings.words)]
    return next((variant.form.digest for variant in variants.readings(definition, words) if words), "")


def within(tree):
    """The name, digest, parameters and normal form of each of a module's functions and methods."""
    for node in tree.body:
        members, prefix = (node.body, f"{node.name}.") if isinstance(node, ast.ClassDef) else ([node], "")
        for member in members:
            if isinstance(member, ast.FunctionDef):
                name, parameters = prefix + member.name, ",".join(each.arg for each in member.args.args)
                yield name, digest(member), parameters, _normal_form(name, member)
