import re
from pathlib import Path

import pytest

import fusedops
from fusedops.dropin import repairs, sources
from tests.helpers import output_of

ROOT = Path(__file__).resolve().parents[1]


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["docs/api.md", "docs/apex.md"])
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


def test_the_lines_for_a_notebook_run():
    (lines,) = re.findall(r"```python\n(.*?)```", page("README.md"), re.DOTALL)
    assert output_of("-c", f"{lines}import apex.optimizers; print('served')") == "served"


def flags_of(file):
    flags = set(re.findall(r'add_?(?:argument|option)\(\s*"(--[\w-]+)', page(file)))
    flags |= set(re.findall(r"usage: fusedops \w+ \[(--[\w-]+)\]", page(file)))
    return flags | set(re.findall(r"(?m)^  (--[\w-]+)", page(file)))  # In a usage text.


def test_every_command_and_flag_is_listed():
    rows = dict(re.findall(r"(?m)^\| `(?:fusedops )?([\w/.]+)(.*)", page("docs/reference.md")))
    commands = {file.stem: file for file in ROOT.glob("fusedops/cli/[a-z]*.py")}
    for name, file in {**commands, "ci/build_wheel.py": "ci/build_wheel.py"}.items():
        assert set(re.findall(r"`(--[\w-]+)", rows[name])) == flags_of(file), name
    scripts = [file for file in ROOT.glob("ci/*.py") if "import entry" in page(file)]
    words = {f"ci/{file.name}" for file in scripts} | flags_of("tests/conftest.py") | flags_of("ci/run_tests.py")
    assert {word for word in words if word not in page("CONTRIBUTING.md")} == set()


def test_every_variable_is_listed():
    code = "".join(page(file) for name in ("fusedops", "buildsys", "ci") for file in ROOT.glob(f"{name}/**/*.py"))
    found = re.findall(r'environ(?:\.get\(|\.setdefault\(|\[)"(\w+)"|"(\w+)" in os\.environ', code)
    others = {name for name in map("".join, found) if not name.startswith("FUSEDOPS_")} - {"PYTORCH_NVCC", "UV_PYTHON"}
    ours = set(re.findall(r'"(FUSEDOPS_[A-Z_]+)"', page("fusedops/_settings.py")))
    assert {name for name in ours | others if not re.search(rf"`{name}\b", page("docs/reference.md"))} == set()


@pytest.mark.parametrize("file", [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))], ids=lambda f: f.name)
def test_the_links_lead_somewhere(file):
    for link in re.findall(r"\]\((?!https:)([^)\s]+)\)", page(file)):
        name, _, anchor = link.partition("#")
        target = file.parent / name if name else file
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", page(target))
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], link
