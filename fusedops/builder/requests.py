"""Finds and builds the extensions that a program compiles as it runs, with `load`, `load_inline` or `get_plugin`."""

from __future__ import annotations

import hashlib
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Any

from fusedops.builder import packing, projects
from fusedops.builder.environment import IN_TARGET
from fusedops.builder.events import Event
from fusedops.builder.workshop import Workshop
from fusedops.prebuilt import Request, installed, keys
from fusedops.toolchain.commands import ODD
from fusedops.toolchain.errors import BuildError


def discover(workshop: Workshop, root: Path, file: Path) -> list[Request] | None:
    """None if the file has no call of a loader."""
    out = workshop.folder / "requests.json"
    workshop.run(workshop.target.python, IN_TARGET, "discover", root, file, out, cwd=root)
    found = json.loads(out.read_text(encoding="utf-8"))
    if found is None:
        return None
    requests = {json.dumps(entry["arguments"]): _request(entry["arguments"], entry["cwd"], file) for entry in found}
    return list(requests.values())


def _request(arguments: dict[str, Any], cwd: str, file: Path) -> Request:
    """A relative path is from the checkout's root, or failing that from the nearest folder of the file that has it."""

    def absolute(path: str) -> str:
        places = [os.path.join(folder, path) for folder in (Path(cwd), *file.parents)]
        return next(filter(os.path.exists, places), places[0])

    sources, options = arguments.get("sources", []), keys.options_among(arguments)
    if "extra_include_paths" in options:
        options["extra_include_paths"] = list(map(absolute, options["extra_include_paths"]))
    return Request(
        arguments["name"], [Path(absolute(s)) for s in ([sources] if isinstance(sources, str) else sources)], options
    )


def _compile(workshop: Workshop, request: Request, folder: Path, cwd: str | Path) -> Path:
    def plain(path: str | Path) -> str:
        """torch does not quote a folder in its ninja file."""
        if not ODD.search(str(path)):
            return str(path)
        link = folder / f"link{len(list(folder.iterdir()))}"
        link.symlink_to(path)
        return str(link)

    folder.mkdir()
    arguments = {**(request.options or {}), "name": request.name}
    if arguments.get("is_standalone"):
        raise BuildError(f"{request.name} is a program, and not a module.", "compile it with a toolkit of your own.")
    if "cpp_sources" not in arguments:
        arguments["sources"] = [
            os.path.join(plain(source.absolute().parent), source.name) for source in request.sources
        ]
    arguments["extra_include_paths"] = [
        plain(os.path.abspath(path)) for path in arguments.get("extra_include_paths", ())
    ]
    (folder / "request.json").write_text(json.dumps(arguments), encoding="utf-8")
    command: list[str | Path] = [workshop.target.python, IN_TARGET, "compile", folder / "request.json", folder]
    module = folder / f"{request.name}.so"
    projects.run(workshop, None, command, cwd, lambda: packing.check(workshop, folder, [module]))
    return module


def _write_metadata(root: Path, name: str, workshop: Workshop) -> None:
    target = workshop.target
    version = "1+" + re.sub(r"[^a-z0-9]+", ".", f"torch{target.torch.partition('+')[0]}.cuda{target.cuda}")
    python = "cp" + target.abi.split("-")[1]
    folder = root / f"{name}-{version}.dist-info"
    folder.mkdir()
    summary = f"A compiled extension for torch {target.torch}, which the fusedops drop-in loads"
    (folder / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nSummary: {summary}\n", "utf-8"
    )
    tag = f"{python.rstrip('t')}-{python}-linux_{platform.machine()}"
    (folder / "WHEEL").write_text(
        f"Wheel-Version: 1.0\nGenerator: fusedops\nRoot-Is-Purelib: false\nTag: {tag}\n", "utf-8"
    )


def _write_nvcc(workshop: Workshop, file: Path) -> None:
    version = subprocess.check_output([workshop.home.toolchain().programs["nvcc"], "--version"], text=True)
    refusal = f"This nvcc only tells its version. {installed.ADVICE}"
    file.parent.mkdir()
    file.write_text(
        f'#!/bin/sh\ncase "$1" in -V | --version) printf %s {shlex.quote(version)} ;;\n'
        f"*) echo {shlex.quote(refusal)} >&2; exit 1 ;; esac\n",
        "utf-8",
    )
    file.chmod(0o755)


def build(workshop: Workshop, request: Request, destination: Path, cwd: str | Path, with_nvcc: bool = False) -> None:
    """`cwd` is the program's working folder. `with_nvcc` is for a program that asks nvcc for its version."""
    if not request.name.isidentifier():
        raise BuildError(f"{request.name!r} cannot be the name of a module.", "give the extension a Python name.")
    missing = [source for source in request.sources if not source.is_file()]
    if missing:
        raise BuildError(f"{workshop.shown(str(missing[0]))} does not exist.", "build from the checkout's top folder.")
    workshop.build = workshop.build._replace(project=os.path.realpath(cwd))
    sources, scratch = keys.sources(request), workshop.folder / f"{request.name}-{len(list(workshop.folder.iterdir()))}"
    module = _compile(workshop, request, scratch, cwd)
    compiled = workshop.happened(Event.COMPILED)
    read = [
        Path(path)
        for path in workshop.happened(Event.READ)
        if path not in compiled and scratch not in Path(path).parents
    ]
    target, has_cuda = workshop.target, any(source.endswith(".cu") for source in compiled)
    record = {"sources": sources, "headers": keys.headers(request, read), "flags": keys.flags(request)}
    key = hashlib.sha256(json.dumps(record).encode()).hexdigest()[:8]
    record.update(format=installed.FORMAT, python=target.abi, torch=target.torch, cuda=target.cuda)
    record.update({name: codes * has_cuda for name, codes in workshop.wanted.gpus._asdict().items()})

    root = scratch / f"wheel-{scratch.name}"
    home = root / installed.FOLDER / f"{request.name}-{key}"
    home.mkdir(parents=True)
    shutil.copy(module, home)
    (home / installed.RECORD).write_text(json.dumps(record, indent=1), encoding="utf-8")
    if with_nvcc:
        _write_nvcc(workshop, home / "bin" / "nvcc")
    _write_metadata(root, f"{installed.FOLDER}_{request.name.strip('_').lower()}_{key}", workshop)
    packing.deliver(workshop, root, destination, is_checked=True)
