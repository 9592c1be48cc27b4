"""The error that a user sees when a build cannot go on."""

from __future__ import annotations


class BuildError(SystemExit):
    """Ends the build with its message and no traceback."""

    def __init__(self, cause: str, cure: str) -> None:
        super().__init__(f"fusedops: {cause}\nTo fix it: {cure}")
