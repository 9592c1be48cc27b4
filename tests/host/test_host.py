"""The stand-in must itself catch a broken kernel, or passing on it means nothing."""

import shutil

import pytest
import torch

import fusedops
from tests import host
from tests.helpers import assert_close

pytestmark = pytest.mark.host


@pytest.mark.parametrize(
    ("right", "wrong", "error", "message"),
    [
        ("row < rows && column < columns", "row <= rows && column < columns", RuntimeError, "out-of-bounds write"),
        ("in[i * apart]", "in[i * apart + 1]", (AssertionError, RuntimeError), None),
        ("  __syncthreads();\n", "", AssertionError, None),
    ],
    ids=["overrun", "wrong-index", "missing-barrier"],
)
def test_a_planted_fault_is_caught(machine, tmp_path, monkeypatch, right, wrong, error, message):
    x, f = torch.randn(1, 2, 21, 30), torch.randn(7)
    want = fusedops.filter2d(x.double(), f)
    machine.install(monkeypatch)
    assert_close(fusedops.filter2d(x, f), want)

    shutil.copytree(host.CSRC, tmp_path / "csrc")
    kernel = tmp_path / "csrc" / "upfirdn2d" / "general.cu"
    assert right in kernel.read_text()
    kernel.write_text(kernel.read_text().replace(right, wrong))
    host.Machine(host.build(tmp_path / "csrc")).install(monkeypatch)
    with pytest.raises(error, match=message):
        assert_close(fusedops.filter2d(x, f), want)
