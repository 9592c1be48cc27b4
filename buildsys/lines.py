"""Puts the release matrix into every wheel, so that `fusedops doctor` can name the line that a machine needs."""

from __future__ import annotations

import json
from pathlib import Path

from setuptools.command.build_py import build_py

from buildsys import architectures, matrix


def summary() -> dict[str, object]:
    return {
        name: {
            "toolkit": line.toolkit,
            "machine_code": architectures.parse(line.architectures).machine_code,
            "platforms": line.platforms,
            "fetches_nvcc": bool(line.nvcc_package),
        }
        for name, line in matrix.LINES.items()
    }


class BuildWithLines(build_py):  # type: ignore[misc]
    def run(self) -> None:
        super().run()
        folder = Path(self.build_lib, "fusedops")
        if folder.is_dir():  # An editable install copies nothing.
            (folder / "_lines.json").write_text(json.dumps(summary()) + "\n", encoding="utf-8")
