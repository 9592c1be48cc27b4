import pytest

from fusedops.dropin.apex_package import amp, casts


@pytest.fixture(autouse=True)
def _amp_is_forgotten():
    yield
    casts.turn_off()
    vars(amp._amp_state).pop("opt_properties", None)
