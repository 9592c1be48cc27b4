from buildsys import ROOT
from tests.helpers import output_of


def test_the_tables_are_those_of_the_committed_reports():
    script = "import figures; page = figures.PAGE.read_text('utf-8'); print(figures.with_tables(page) == page)"
    assert output_of("-c", script, cwd=ROOT / "ci") == "True"
