import re
from pathlib import Path

import pytest

import fusedops
from fusedops.dropin import repairs, sources

ROOT = Path(__file__).resolve().parents[1]


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["README.md", "docs/api.md", "docs/apex.md"])
def test_the_examples_run(name, monkeypatch):
    monkeypatch.delenv("FUSEDOPS_STRICT")
    examples = re.findall(r"```python\n(.*?)```", page(name), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})


def test_every_repair_extension_and_public_name_is_listed():
    listed = page("docs/drop-in.md") + page("docs/repairs.md") + page("docs/api.md")
    names = [item.name for item in (*repairs.REPAIRS, *sources.EXTENSIONS)] + fusedops.__all__
    assert [name for name in names if not re.search(rf"\b{name}\b", listed)] == []
