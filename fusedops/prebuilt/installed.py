"""Offers the modules that `fusedops build` has made for `load`, `load_inline` and `get_plugin`.

Each is a folder under fusedops_built/, with the module and a record of what it was built from. Such wheels outlive the
fusedops that made them, so a record says which format it has.
"""

from __future__ import annotations

import functools
import importlib.util
import json
import os
import sys
import sysconfig
from pathlib import Path
from typing import Any, Iterator

from fusedops.prebuilt import Offer, Refusal, Request, binaries, keys

FOLDER, RECORD, FORMAT = "fusedops_built", "record.json", 1
ON_DEMAND = "FUSEDOPS_BUILD"  # Names the folder into which `fusedops run --build` unpacks what it builds.
ADVICE = "Build it with `fusedops build DIR --install`, or start the program with `fusedops run --build`."


def folders(name: str = "*") -> list[Path]:
    places = [*filter(None, [os.environ.get(ON_DEMAND)]), *sys.path]
    found = (record for place in places for record in sorted(Path(place, FOLDER).glob(f"{name}-*/{RECORD}")))
    return [record.parent for record in found]


def _runs_here(record: dict[str, Any], torch: Any) -> bool:
    count = torch.cuda.device_count() if record["machine_code"] and torch.cuda.is_available() else 0
    gpus = ["{}.{}".format(*torch.cuda.get_device_capability(index)) for index in range(count)]
    return not gpus or any(binaries.runs_on(gpu, record["machine_code"], record["ptx"]) for gpu in gpus)


def _differences(record: dict[str, Any], request: Request) -> Iterator[str]:
    if record["format"] > FORMAT:
        yield "a later fusedops made it"
        return
    given = keys.sources(request)
    if [name for name, _ in given] != [name for name, _ in record["sources"]]:
        yield "it has other source files"
    else:
        yield from (
            f"{path} has changed"
            for path, *pair in zip(request.sources, given, record["sources"])
            if pair[0] != pair[1]
        )
    if record["python"] != sysconfig.get_config_var("SOABI"):
        yield f"it is for {record['python']}, and this Python is {sysconfig.get_config_var('SOABI')}"
    if request.options is None:  # `scan` knows no more.
        return
    roots = keys.roots(request)
    for root, path, digest in record["headers"]:
        file = roots[root] / path if 0 <= root < len(roots) else Path(path)
        if keys.digest(file) != digest:
            yield f"{os.path.normpath(file)} has changed"
    flags = keys.flags(request)
    yield from (
        f"`{name}` has changed"
        for name in sorted({*flags, *record["flags"]})
        if flags.get(name) != record["flags"].get(name)
    )
    torch = sys.modules["torch"]
    if [record["torch"], record["cuda"]] != [torch.__version__, torch.version.cuda]:
        yield (
            f"it is for torch {record['torch']} with CUDA {record['cuda']}, "
            f"and this is {torch.__version__} with {torch.version.cuda}"
        )
    if not _runs_here(record, torch):
        yield f"it has code for {', '.join(record['machine_code'])} only"


@functools.lru_cache(maxsize=None)
def _load(file: Path, is_python_module: bool) -> Any:
    if not is_python_module:
        sys.modules["torch"].ops.load_library(str(file))
        return str(file)
    spec: Any = importlib.util.spec_from_file_location(file.stem, file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def answer(request: Request) -> Offer | Refusal | None:
    closest: list[str] | None = None
    for folder in folders(request.name) if request.name.isidentifier() else ():
        record = json.loads((folder / RECORD).read_text(encoding="utf-8"))
        found = list(_differences(record, request))
        if not found:
            is_module = record["flags"].get("is_python_module", True)
            notes = ["by an installed wheel, if the headers, flags and torch are still the same"]
            return Offer(functools.partial(_load, folder / f"{request.name}.so", is_module), notes)
        closest = min(found, closest or found, key=len)
    return None if closest is None else Refusal([f"its installed wheel is stale: {', '.join(closest)}"], ADVICE)


def stand_in_toolkit() -> str | None:
    """For a program that asks nvcc for its version before it calls a loader. Its wheel has an nvcc that answers."""
    return next((str(folder) for folder in folders() if (folder / "bin" / "nvcc").exists()), None)
