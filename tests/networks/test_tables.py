"""Each row of each family's table, against the plain networks and the record of the repositories' methods."""

import ast
import inspect
from pathlib import Path

import pytest

from fusedops import networks
from fusedops.networks import catalogue, families
from fusedops.networks.methods import PLAIN
from tests.networks import versions

ROWS = [(name, row) for name, each in catalogue.load().families.items() for row in each.methods]
LISTED = [(name, row.name, digest, home) for name, row in ROWS for digest, home in row.versions.items()]
FOLDER = Path(families.__file__).parent


def plain_versions(name):
    files = [*FOLDER.glob(f"{name}/plain*.py"), *FOLDER.glob("shared/plain*.py")]
    return [version for file in files for version in versions.within(ast.parse(file.read_bytes()))]


def test_the_tables_list_the_recorded_versions_and_no_others():
    assert sorted(row for row in LISTED if row[3] != PLAIN) == sorted(each[:4] for each in versions.recorded())
    assert len(LISTED) == len(catalogue.load().methods)


@pytest.mark.parametrize("name", families.SIGNS)
def test_the_plain_digests_are_up_to_date(name):
    listed = {(method, digest) for owner, method, digest, home in LISTED if (owner, home) == (name, PLAIN)}
    now = {(method, digest) for method, digest, *_ in plain_versions(name)}
    assert listed == {(method, digest) for method, digest in now if method in dict(listed)}


@pytest.mark.parametrize(("name", "row"), [each for each in ROWS if each[1].step], ids=lambda value: value[0][:40])
def test_a_step_has_a_plain_version_and_takes_the_arguments_of_every_version(name, row):
    assert PLAIN in row.versions.values()
    ours = list(inspect.signature(row.step).parameters)
    for version in versions.recorded():
        if version.family == name and version.digest in row.versions:
            theirs = version.parameters.split(",")
            while row.spellings and len(theirs) > len(ours) and theirs[-1] not in row.spellings.words:
                theirs.pop()  # A call that uses an option of the version's own does not reach the step.
            assert ours[1 : len(theirs)] == theirs[1:]


@pytest.mark.parametrize(("name", "row"), [each for each in ROWS if each[1].spellings], ids=lambda value: value[0][:40])
def test_the_normal_forms_are_those_of_the_versions(name, row):
    real = {each.normal_form for each in versions.recorded() if each.digest in row.versions}
    plain = {form for _, digest, _, form in plain_versions(name) if digest in row.versions}
    assert set(row.spellings.normal_forms) == real | plain


def test_the_engine_names_no_family():
    words = ("stylegan", "rosinality", "nvidia", "gradfix", "synthesis", "persistence", "use_fp16", "ncsn")
    files = [*Path(networks.__file__).parent.glob("*.py"), *FOLDER.parents[1].glob("graphs/*.py")]
    assert [(file.name, word) for file in files for word in words if word in file.read_text().lower()] == []
