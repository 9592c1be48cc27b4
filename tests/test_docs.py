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


def test_the_reference_has_every_command_flag_and_variable():
    rows, command = {}, None
    for line in page("docs/reference.md").splitlines():
        first = re.match(r"\| `(?:fusedops )?([\w/.]+)", line)
        command = first.group(1) if first else command
        rows[command] = rows.get(command, "") + line
    scripts = [*ROOT.glob("fusedops/cli/[a-z]*.py"), ROOT / "tests/conftest.py"]
    scripts += [file for file in ROOT.glob("benchmarks/*.py") if "argparse" in page(file)]
    scripts += [file for file in ROOT.glob("ci/*.py") if "import entry" in page(file)]
    for file in scripts:
        name = file.stem if file.parent.name == "cli" else file.relative_to(ROOT).as_posix()
        flags = set(re.findall(r'add_?(?:argument|option)\(\s*"(--[\w-]+)', page(file)))
        flags |= set(re.findall(r"usage: fusedops \w+ \[(--[\w-]+)\]", page(file)))
        flags |= set(re.findall(r"(?m)^  (--[\w-]+)", page(file)))  # In a usage text.
        assert set(re.findall(r"`(--[\w-]+)", rows[name].partition("## ")[0])) == flags, name

    code = "".join(
        page(file) for folder in ("fusedops", "buildsys", "ci", "benchmarks") for file in ROOT.glob(f"{folder}/**/*.py")
    )
    variables = re.findall(
        r'"(FUSEDOPS_[A-Z_]+)"|environ(?:\.get\(|\.setdefault\(|\[)"(\w+)"|"(\w+)" in os\.environ', code
    )
    assert {
        name for name in map("".join, variables) if not re.search(rf"`{name}\b", page("docs/reference.md"))
    } == set()
