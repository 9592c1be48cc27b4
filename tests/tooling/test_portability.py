"""Keeps csrc/ to what compilers for Linux and for Windows read alike."""

import re
import subprocess
import sysconfig

import pytest

from buildsys import ROOT

SOURCES = sorted(path for path in (ROOT / "csrc").rglob("*") if path.suffix in (".cpp", ".cu", ".cuh", ".h"))


def test_sources_avoid_what_windows_lacks_or_sizes_differently():
    # `long` is 32 bits there, `and` and `or` need a header, and other encodings are read in the local code page.
    forbidden = re.compile(r"\b(long|__int128|__attribute__|__builtin_\w+|ssize_t|M_PI|and|or|not)\b|unistd|[^\0-\x7f]")
    code = {path.name: re.sub(r'//.*|"[^"\n]*"', "", path.read_text(encoding="utf-8")) for path in SOURCES}
    assert {name: forbidden.findall(text) for name, text in code.items() if forbidden.search(text)} == {}


@pytest.mark.parametrize(
    "source", [path for path in SOURCES if path.suffix in (".cpp", ".cu")], ids=lambda path: path.name
)
def test_sources_are_standard_cpp17(source):
    if source.parent.name == "platform":
        pytest.skip("needs the CUDA runtime's headers")
    includes = [f"-I{ROOT / 'tests' / 'host'}", f"-I{ROOT / 'csrc'}", f"-isystem{sysconfig.get_paths()['include']}"]
    command = ["g++", "-std=c++17", "-pedantic-errors", "-fsyntax-only", *includes, "-xc++", source]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
