"""Gives a job's folders plain names, as links in a scratch folder, and turns those names back into the real paths."""

from __future__ import annotations

import os
import re
from pathlib import Path

from fusedops.builder.compiler.jobs import Job
from fusedops.toolchain.commands import ODD


class Links:
    def __init__(self, scratch: Path, is_portable: bool) -> None:
        """A portable job runs in `scratch`. Any other gets links only for paths that nvcc would pass to a shell."""
        self._scratch, self._is_portable = scratch, is_portable
        self._names: dict[str, str] = {}  # For each real folder.

    def _folder(self, real: str, name: str) -> str:
        if not (self._is_portable or ODD.search(real)):
            return real
        if real not in self._names:
            name = f"{name}{len(self._names)}"
            (self._scratch / name).symlink_to(real)
            self._names[real] = name if self._is_portable else str(self._scratch / name)
        return self._names[real]

    def _file(self, path: str) -> str:
        folder, name = os.path.split(path)
        return os.path.join(self._folder(os.path.realpath(folder), "_source"), name)

    def apply(self, job: Job) -> Job:
        """A forced header that is not a path from here is looked for in the folders."""
        return job._replace(
            sources=list(map(self._file, job.sources)),
            forced=[self._file(header) if os.path.isfile(header) else header for header in job.forced],
            folders=[(flag, self._folder(folder, "_include")) for flag, folder in job.folders],
        )

    def real(self, text: str) -> str:
        folders = {name: real for real, name in self._names.items()}
        pattern = r"(?<![\w/])(?:\./)?({})(?=/)".format("|".join(map(re.escape, folders)))
        return re.sub(pattern, lambda match: folders[match.group(1)], text) if folders else text

    def real_files(self, files: list[str]) -> list[str]:
        start = str(self._scratch) if self._is_portable else os.getcwd()
        folders = {folder: os.path.realpath(os.path.join(start, folder)) for folder in set(map(os.path.dirname, files))}
        return [os.path.join(folders[folder], name) for folder, name in map(os.path.split, files)]
