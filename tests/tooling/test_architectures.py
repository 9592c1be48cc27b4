import pytest

from fusedops.toolchain import architectures
from fusedops.toolchain.errors import BuildError

SUPPORTED = ["7.5", "8.0", "8.6", "9.0", "10.0"]


@pytest.mark.parametrize(
    ("text", "machine_code", "ptx"),
    [
        ("8.6", ["8.6"], []),
        ("10.0 7.5;8.0,9.0a+PTX; ", ["7.5", "8.0", "9.0a", "10.0"], ["9.0a"]),
        ("Ampere", ["8.0", "8.6"], ["8.6"]),
        ("Ampere+PTX, 8.0, turing", ["7.5", "8.0", "8.6"], ["7.5", "8.6"]),
        ("Ampere+Tegra", ["8.7"], []),
    ],
)
def test_spellings(text, machine_code, ptx):
    assert architectures.parse(text) == (machine_code, ptx)


def test_flags():
    assert architectures.parse("8.0 9.0a+PTX").flags() == [
        "-gencode=arch=compute_80,code=sm_80",
        "-gencode=arch=compute_90a,code=sm_90a",
        "-gencode=arch=compute_90a,code=compute_90a",
    ]


@pytest.mark.parametrize("text", ["86", "sm_86", "All", "8.6+", "+PTX", "8.0$(id)"])
def test_nonsense_is_refused(text):
    with pytest.raises(BuildError, match="not an architecture"):
        architectures.parse(text)


def test_native_asks_the_driver(monkeypatch):
    monkeypatch.setattr(architectures, "_installed_gpus", lambda: "8.6\n7.5\n8.6\n")
    assert architectures.parse("native") == (["7.5", "8.6"], [])


@pytest.mark.parametrize("unset", ["", " ; "])
def test_the_default_shrinks_to_what_nvcc_has(unset):
    assert architectures.choose(unset, "5.0 8.0 9.0 12.0+PTX", SUPPORTED, "nvcc") == (["8.0", "9.0"], ["9.0"])


def test_a_request_does_not():
    with pytest.raises(BuildError, match=r"asks for 5\.0, which nvcc 13 cannot compile\.\n.*7\.5 8\.0 8\.6 9\.0 10\.0"):
        architectures.choose("5.0 9.0a", "", SUPPORTED, "nvcc 13")
