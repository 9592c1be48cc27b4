import json

import pytest
import torch

from fusedops import cli
from fusedops.bench import cases, contenders, lists, measure
from tests.helpers import assert_close

SINGLE = [case for case in cases.all_cases() if isinstance(case, cases.Case)]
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
    small = [case._replace(dtype=torch.float32) for case in SINGLE]
    monkeypatch.setattr(cases, "all_cases", lambda: small)
    (tmp_path / "mine.py").write_text(PEER)
    options = ["--only", "per call", "--skip", "compile", "--json", "--peer", str(tmp_path / "mine.py")]
    assert cli.main(["bench", *options]) == 0
    printed = capsys.readouterr()
    forward, recorded, blur = json.loads(printed.out)["cases"]
    assert list(forward["microseconds"]) == ["fusedops", "eager", "mine"]
    assert recorded["failures"] == {"mine": "KeyError: 'no gradients here'"}
    assert (list(blur["microseconds"]), blur["failures"]) == (["fusedops", "eager"], {})
    assert "of copy" in printed.err


@pytest.mark.parametrize("case", SINGLE, ids=lambda case: case.name)
def test_eager_pytorch_is_timed_on_the_same_maths(case):
    image = 1, 64 if case.op == "group_norm" else 2, 30, 30
    small = case._replace(dtype=torch.float64, shape=image if len(case.shape) == 4 else (3, case.shape[1]))
    arguments, eager = small.arguments(torch.device("cpu")), contenders.eager(small)
    if eager is None:
        pytest.skip(f"this torch has no {case.op}")
    assert_close(eager(**arguments), contenders.ours(small)(**arguments))


def test_the_models_have_their_published_sizes():
    sizes = {
        case.model: (len(case.shapes), sum(torch.Size(s).numel() for s in case.shapes)) for case in lists.list_cases()
    }
    assert sizes == {"GPT-2 medium": (292, 354_823_168), "ResNet-50": (161, 25_557_032)}


@pytest.mark.parametrize("case", lists.list_cases()[6:], ids=lambda case: case.name)
def test_list_cases_run(case):
    field = {"fusedops": contenders.ours, "eager": contenders.eager, "compile": contenders.compiled}
    row = measure.measure_case(case._replace(shapes=((5,), (2, 3))), field, torch.device("cpu"), 1e9)
    assert (row["failures"], row["bytes"] % 44) == ({}, 0)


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


@pytest.mark.parametrize(
    ("op", "mode", "tensors"),
    [
        ("bias_act", "forward", 2),
        ("bias_act", "backward", 5),
        ("upfirdn2d", "backward", 4),
        ("rms_norm", "gradient", 3),
    ],
)
def test_compulsory_bytes(op, mode, tensors):
    case = cases.Case(op, "", torch.float16, (2, 5), {}, mode=mode)
    assert case.compulsory_bytes(lambda **_: torch.zeros(10), case.arguments("cpu")) == 20 * tensors


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--only", "gelu"], "See the names with --list"), (["--peer", "none.py"], "is not a file")],
)
def test_bad_options(capsys, options, message):
    with pytest.raises(SystemExit):
        cli.main(["bench", *options])
    assert message in capsys.readouterr().err
