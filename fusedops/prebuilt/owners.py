"""Which installed package a compiled module belongs to, and the command that builds it again."""

from __future__ import annotations

import csv
import os
import shlex
import sys
from pathlib import Path
from typing import Iterator

COMPANIONS = ("torchvision", "torchaudio", "torchtext")  # Each release fits one of torch, and has no sdist.


def reinstall_command(metadata: str) -> str:
    """For the package with this .dist-info folder.

    A wheel's guard has a copy of this function's source, so it uses nothing from outside.
    """
    import json
    import os
    import shlex
    import urllib.parse

    name, _, version = os.path.basename(metadata).rpartition(".")[0].partition("-")
    words = ["--no-binary", name, f"{name}=={version.partition('+')[0]}"]
    if os.path.isfile(os.path.join(metadata, "direct_url.json")):
        with open(os.path.join(metadata, "direct_url.json"), encoding="utf-8") as file:
            origin = json.load(file)
        url, folder = origin["url"], f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
        if "vcs_info" in origin:
            words = [f"{origin['vcs_info']['vcs']}+{url}@{origin['vcs_info']['commit_id']}{folder}"]
        elif "dir_info" in origin:
            words = ["-e"] * origin["dir_info"].get("editable", False)
            words.append(urllib.parse.unquote(urllib.parse.urlsplit(url).path))
        elif not url.endswith(".whl"):
            words = [url + folder]
    return " ".join(["fusedops install --force-reinstall --no-deps", *map(shlex.quote, words)])


def command_for(metadata: Path) -> str:
    name = metadata.name.partition("-")[0]
    return f"fusedops install {name}" if name in COMPANIONS else reinstall_command(str(metadata))


def modules_of_packages() -> Iterator[tuple[Path, Path]]:
    """Each .dist-info folder with each of its compiled files."""
    for folder in dict.fromkeys(filter(os.path.isdir, sys.path)):
        for record in sorted(Path(folder).glob("*.dist-info/RECORD")):
            lines = [line for line in record.read_text("utf-8", "replace").splitlines() if ".so" in line]
            yield from ((record.parent, Path(folder, row[0])) for row in csv.reader(lines) if row[0].endswith(".so"))


def advice(file: str) -> str:
    """A sentence that names the module's package and the cure."""
    real = os.path.realpath(file)
    for metadata, module in modules_of_packages():
        if module.name == os.path.basename(file) and os.path.realpath(module) == real:
            name = metadata.name.partition("-")[0]
            return f"It belongs to the package {name}. For this torch and GPU, run: {command_for(metadata)}"
    for folder in Path(real).parents:
        if folder.name in ("site-packages", "dist-packages"):
            break
        if (folder / "setup.py").is_file() or (folder / "pyproject.toml").is_file():
            command = f"fusedops install --no-deps -e {shlex.quote(str(folder))}"
            return f"It belongs to the project in {folder}. For this torch and GPU, run: {command}"
    return "For this torch and GPU, run the command that built it again, with `fusedops run --build` before it."
