import json

import pytest
import torch

from fusedops import cli
from fusedops.bench import cases, contenders, measure
from tests.helpers import assert_close

PEER = """
def bias_act(x, b, act, clamp):
    if x.requires_grad:
        raise KeyError("no gradients here")
    return x + b[:, None, None]

def upfirdn2d(**_):
    raise NotImplementedError
"""


def test_the_report_has_a_column_for_a_peer(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(measure, "_COPY_BYTES", 2**16)
    monkeypatch.setattr(
        cases, "all_cases", lambda known=cases.all_cases: [c._replace(dtype=torch.float32) for c in known()]
    )
    (tmp_path / "mine.py").write_text(PEER)
    options = ["--only", "per call", "--skip", "compile", "--json", "--peer", str(tmp_path / "mine.py")]
    assert cli.main(["bench", *options]) == 0
    printed = capsys.readouterr()
    forward, recorded, blur = json.loads(printed.out)["cases"]
    assert list(forward["microseconds"]) == ["fusedops", "eager", "mine"]
    assert recorded["failures"] == {"mine": "KeyError: 'no gradients here'"}
    assert (list(blur["microseconds"]), blur["failures"]) == (["fusedops", "eager"], {})
    assert "of copy" in printed.err


@pytest.mark.parametrize("case", cases.all_cases(), ids=lambda case: case.name)
def test_eager_pytorch_is_timed_on_the_same_maths(case):
    small = case._replace(dtype=torch.float64, shape=(1, 2, 30, 30))
    arguments = small.arguments(torch.device("cpu"))
    assert_close(contenders.eager(small)(**arguments), contenders.ours(small)(**arguments))


def test_only_whole_networks_are_summed():
    known = cases.all_cases()
    chosen = [case for case in known if case.group == "StyleGAN3-T forward"] + known[-3:]
    rows = [{"case": case.name, "microseconds": {"fusedops": 2.0}, "bytes": 100} for case in chosen]
    (total,) = [row for row in measure.with_sums(chosen, rows, known, 1e8) if row not in rows]
    assert (total["case"], total["microseconds"], total["share_of_copy"]) == (
        "StyleGAN3-T forward, sum",
        {"fusedops": 30},
        0.5,
    )


def test_backward_moves_five_tensors():
    x = torch.zeros(10, dtype=torch.float16)
    case = cases.Case("bias_act", "", x.dtype, x.shape, {})
    assert (case.compulsory_bytes(x, x), case._replace(mode="backward").compulsory_bytes(x, x)) == (40, 100)


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--only", "gelu"], "See the names with --list"), (["--peer", "none.py"], "is not a file")],
)
def test_bad_options(capsys, options, message):
    with pytest.raises(SystemExit):
        cli.main(["bench", *options])
    assert message in capsys.readouterr().err
