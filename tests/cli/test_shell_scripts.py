"""`fusedops run train.sh`."""

import os
import sys

import pytest

from tests.helpers import RUN, python

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")

TRAIN = """python -c "import sys; print('fusedops.dropin' in sys.modules, sys.argv[1:])" "$@"\n"""


@pytest.fixture
def run(tmp_path):
    def run(text, *before):
        (tmp_path / "my train.sh").write_bytes(text.encode())
        path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
        return python(*RUN, *before, "my train.sh", "a b", cwd=tmp_path, PATH=path)

    return run


@pytest.mark.parametrize(
    "text",
    [
        TRAIN,
        "#!/usr/bin/env bash\n[[ 1 ]] && " + TRAIN,
        "#!/bin/sh -e\n" + TRAIN,
        f"\ufeff#!/bin/sh\n{TRAIN}".replace("\n", "\r\n"),
    ],
)
def test_a_script_with_no_run_bit_gets_its_shell(run, text):
    result = run(text)
    assert (result.stdout, result.stderr) == ("True ['a b']\n", "")


@pytest.mark.parametrize("before", [(), ("bash",)])
@pytest.mark.parametrize("setting", ["export PYTHONPATH={}\n", "PYTHONPATH={} ", "export PYTHONPATH={}:$PYTHONPATH\n"])
def test_a_script_that_sets_pythonpath_stays_active(run, setting, before):
    result = run(setting.format(os.environ.get("PYTHONPATH", ".")) + TRAIN, *before)
    assert (result.stdout, result.stderr) == ("True ['a b']\n", "")


def test_a_script_whose_python_cannot_be_reached_gets_a_warning(run):
    result = run(f"export PYTHONPATH=.\n'{sys.executable}' -c pass\n")
    assert result.returncode == 0
    assert "Run `fusedops enable` once" in result.stderr
