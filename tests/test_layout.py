"""Imports run one way. docs/architecture.md has the same table."""

import ast
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
PLUMBING = {"_settings", "_log", "_wrapping", "_files"}
TORCH_SIDE = {"torch", "_compat", "_versions"}
LAYERS = {"ops", "nn", "optim", "networks"}
FRONT_ENDS = {"cli", "bench", "diagnosis"}
EVERYTHING = {
    *TORCH_SIDE,
    *LAYERS,
    *FRONT_ENDS,
    "_native",
    "_build_info",
    "checkpoints",
    "dropin",
    "prebuilt",
    "builder",
    "toolchain",
    "fusedops",
}
# What each part of the project may import, beside itself, the plumbing and the standard library.
ALLOWED = {
    "toolchain": set(),
    "prebuilt": set(),
    "builder": {"toolchain", "prebuilt"},
    **{name: set() for name in PLUMBING},
    "_versions": set(),
    "_build_info": set(),
    "_compat": {"torch", "_versions"},
    "_native": {"torch", "_compat", "_build_info", "_C"},
    "ops": {*TORCH_SIDE, "_native"},
    "nn": {*TORCH_SIDE, "ops"},
    "graphs": TORCH_SIDE,
    "networks": {*TORCH_SIDE, "ops", "graphs"},
    "optim": {*TORCH_SIDE, "ops"},
    "dropin": {*TORCH_SIDE, *LAYERS, "prebuilt"},
    "checkpoints": {*TORCH_SIDE, "networks", "dropin"},
    "__init__": {*LAYERS, "checkpoints", "dropin"},
    "__main__": {"cli"},
    **dict.fromkeys(FRONT_ENDS, EVERYTHING),
    "buildsys": {"toolchain", "_versions", "fusedops", "setuptools", "torch"},
}
# A repair imports the library that it repairs, once the program has.
REPAIRED = {"matplotlib", "numpy", "PIL", "scipy", "skimage", "torchvision"}

pytestmark = pytest.mark.skipif(sys.version_info < (3, 10), reason="needs sys.stdlib_module_names")


def part_of(dotted):
    first, second, *_ = [*dotted.split("."), ""]
    return second if first == "fusedops" and second not in ("", "__version__") else first


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (part_of(alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (part_of(f"{node.module}.{alias.name}") for alias in node.names)


def test_each_part_imports_only_what_it_may():
    broken = []
    for file in [*ROOT.glob("fusedops/**/*.py"), *ROOT.glob("buildsys/*.py")]:
        part = part_of(".".join(file.relative_to(ROOT).with_suffix("").parts))
        allowed = {part, *PLUMBING, *ALLOWED[part], *sys.stdlib_module_names}
        allowed |= REPAIRED if "repairs" in file.parts else set()
        broken += [f"{file.relative_to(ROOT)} imports {name}" for name in imports_of(file) if name not in allowed]
    assert broken == []


def test_only_one_module_names_the_binary():
    files = [file for file in ROOT.glob("fusedops/**/*.py") if '"fusedops._C"' in file.read_text(encoding="utf-8")]
    assert [file.name for file in files] == ["_native.py"]
