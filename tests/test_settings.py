"""Every switch has the same grammar."""

import re
from pathlib import Path

import pytest

import fusedops
from fusedops import _settings
from tests.helpers import RUN, python

EACH_SWITCH = pytest.mark.parametrize("switch", _settings.SWITCHES, ids=lambda switch: switch.name)


@EACH_SWITCH
def test_the_words_of_a_switch(switch, monkeypatch):
    for want, texts in ((True, ["1", "true", "Yes", " ON\r"]), (False, ["0", "FALSE", "no", "off "])):
        for text in texts:
            monkeypatch.setenv(switch.name, text)
            assert switch.is_on() is want
    monkeypatch.setenv(switch.name, "")
    assert switch.is_on() is switch.default


@EACH_SWITCH
def test_another_word_is_an_error(switch, monkeypatch):
    monkeypatch.setenv(switch.name, "of")
    with pytest.raises(ValueError, match=f"{switch.name} is 'of'. Set it to 1, true, yes, on to turn it on"):
        fusedops.activate()


def test_the_command_refuses_a_mistyped_switch_before_the_program_starts():
    result = python(*RUN, "-c", "print('started')", FUSEDOPS_STRICT="flase")
    assert (result.returncode, result.stdout) == (2, "")
    assert "FUSEDOPS_STRICT is 'flase'" in result.stderr


@pytest.mark.parametrize(
    ("text", "want"), [("off", []), ("True", ["all"]), ("Apex; sampler,np-int", ["apex", "sampler", "np-int"])]
)
def test_a_list_takes_a_switchs_words_too(text, want, monkeypatch):
    monkeypatch.setenv("FUSEDOPS_NO_REPAIRS", text)
    assert _settings.switched_off(_settings.NO_REPAIRS) == want


def test_blocks_of_as_written_nest():
    with fusedops.as_written():
        with fusedops.as_written():
            pass
        assert "as_written()" in _settings.why_not_accelerated()
    assert _settings.why_not_accelerated() is None


def test_no_other_module_reads_them():
    names = "|".join(value.name for value in vars(_settings).values() if isinstance(value, _settings.Variable))
    files = Path(fusedops.__file__).parent.rglob("*.py")
    pattern = re.compile(rf"""environ(\.get\(|\[)["']({names})["']""")
    assert [file.name for file in files if pattern.search(file.read_text(encoding="utf-8"))] == []
