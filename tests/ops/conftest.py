import pytest

from fusedops import _native


@pytest.fixture
def launches(monkeypatch):
    """The names of our kernels that the test has launched so far."""
    names = []
    monkeypatch.setattr(_native, "listeners", [lambda name, _: names.append(name)])
    return names
