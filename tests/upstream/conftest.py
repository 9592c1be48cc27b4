import os
from pathlib import Path

import pytest

from tests.upstream.checkouts import Checkout


@pytest.fixture
def checkout(request, tmp_path):
    """Opens a working copy of one repository of the folder that --checkouts names."""

    def open_copy(name, needs=()):
        folder = request.config.getoption("--checkouts")
        if folder is None:
            pytest.skip("needs --checkouts DIR, a folder of upstream repositories")
        if not os.path.isdir(folder):
            raise pytest.UsageError(f"--checkouts must name a folder, got {folder}")
        if not Path(folder, name).is_dir():
            pytest.skip(f"needs a checkout in {Path(folder, name)}")
        return Checkout(Path(folder, name), tmp_path).needs(*needs)

    return open_copy
