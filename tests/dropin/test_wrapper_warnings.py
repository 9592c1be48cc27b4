"""NVIDIA's wrappers warn about their own kernels. Only what is true of ours reaches the program."""

import pytest

from tests.helpers import python


@pytest.mark.parametrize(
    ("message", "is_shown"),
    [("filtered_lrelu called with non-default cuda stream, and so on", False), ("filtered_lrelu is slow here", True)],
)
def test_only_the_warning_about_streams_is_dropped(message, is_shown):
    result = python("-c", f"import warnings, fusedops.dropin.nvidia; warnings.warn({message!r}, RuntimeWarning)")
    assert (result.returncode, message in result.stderr) == (0, is_shown)
