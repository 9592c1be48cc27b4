"""usage: python -m ci.audit WHEEL LINE [PLATFORM]

Holds a wheel to the matrix. LINE may be "pure". Runs in the tools' environment; ci/build_wheel.py calls it.
"""

from __future__ import annotations

import json
import re
import subprocess
import sys
import tempfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from email.parser import Parser
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name, parse_wheel_filename

from buildsys import version
from ci import binary, device_code, matrix
from ci.windows.convert import RUNTIME, RUNTIME_LICENSE
from fusedops.toolchain import architectures, compilers
from fusedops.toolchain.lines import LINES
from fusedops.toolchain.targets import PURE, Target

# What every machine has. The driver is opened at run time, so it is not among them.
_SYSTEM_LIBRARY = re.compile(
    r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so\.\d+|ld-linux-[\w-]+\.so\.\d"
    r"|(python3|kernel32|api-ms-win-crt-[\w-]+)\.dll"
)
# The newer tags have older aliases that pip before 20.3 needs.
_ALIASES = {"manylinux_2_17": "manylinux2014"}


class Wheel(NamedTuple):
    path: Path
    folder: Path  # Where it is unpacked.
    target: Target | None  # None for the pure-Python wheel.

    @property
    def files(self) -> list[str]:
        return [file.relative_to(self.folder).as_posix() for file in self.folder.rglob("*") if file.is_file()]

    @property
    def module(self) -> Path:
        return self.folder / "fusedops" / ("_C.abi3.so" if self.target and self.target.is_linux else "_C.pyd")


Problems = Iterator[str]


def _tool(*command: str | Path) -> tuple[int, str]:
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
    return result.returncode, result.stdout.decode(errors="replace").strip()


def check_name(wheel: Wheel) -> Problems:
    expected = (f"fusedops-{wheel.target.line.name}" if wheel.target else "fusedops", version())
    name, number, _, _ = parse_wheel_filename(wheel.path.name)
    metadata = Parser().parsestr(next(wheel.folder.glob("*.dist-info/METADATA")).read_text(encoding="utf-8"))
    for found in ((name, str(number)), (canonicalize_name(metadata["Name"]), metadata["Version"])):
        if found != expected:
            yield f"it is called {' '.join(found)}, not {' '.join(expected)}"
    required = [line for line in metadata.get_all("Requires-Dist", []) if not line.endswith('; extra == "build"')]
    if required != ["torch"]:
        yield f"it requires {required}, not just torch"


def check_tags(wheel: Wheel) -> Problems:
    required = f"cp37-abi3-{wheel.target.platform_tag}" if wheel.target else "py3-none-any"
    allowed = {required, *(required.replace(new, old) for new, old in _ALIASES.items())}
    inside = Parser().parsestr(next(wheel.folder.glob("*.dist-info/WHEEL")).read_text(encoding="utf-8"))
    for tags in (set(map(str, parse_wheel_filename(wheel.path.name)[3])), set(inside.get_all("Tag", []))):
        if required not in tags or tags - allowed:
            yield f"it is tagged {', '.join(sorted(tags))}, not {required}"


def check_contents(wheel: Wheel) -> Problems:
    native = {f"fusedops/{wheel.module.name}", "fusedops/_build.json"} if wheel.target else set()
    if wheel.target and not wheel.target.is_linux:
        native |= {f"fusedops/{RUNTIME}", f"fusedops/{RUNTIME_LICENSE}"}
    launchers = [f"dropin/startup/bin/{name}" for name in ("python", "python3", "torchrun")]
    data = {f"fusedops/{name}" for name in ("dropin/repairs/removed.txt", *launchers)}
    for name in sorted(native - set(wheel.files)):
        yield f"{name} is missing"
    for name in sorted(set(wheel.files) - native - data):
        if not re.fullmatch(
            r"fusedops/.*\.py|fusedops/builder/headers/.*\.h|fusedops/py\.typed|fusedops[^/]*\.dist-info/.*", name
        ):
            yield f"{name} does not belong in it"


def check_size(wheel: Wheel) -> Problems:
    size, limit = wheel.path.stat().st_size, matrix.DATA["limits"]["wheel_bytes"]
    if size > limit:
        yield f"it has {size} bytes, over the limit of {limit}"


def check_metadata(wheel: Wheel) -> Problems:
    status, output = _tool(sys.executable, "-m", "twine", "--no-color", "check", "--strict", wheel.path)
    if status:
        yield f"twine check failed: {output}"


def check_record(wheel: Wheel, target: Target) -> Problems:
    record = json.loads(wheel.module.with_name("_build.json").read_text(encoding="utf-8"))
    expected = {"line": target.line.name, **architectures.parse(target.line.architectures)._asdict()}
    if not record.pop("toolkit").startswith("{}.{}.".format(*target.line.release)) or record != expected:
        yield f"_build.json does not describe CUDA {target.line.toolkit} with {expected}"


def check_architectures(wheel: Wheel, target: Target) -> Problems:
    expected = architectures.parse(target.line.architectures)
    for kind, option, capabilities in (
        ("machine code", "-lelf", expected.machine_code),
        ("PTX", "-lptx", expected.ptx),
    ):
        listing = ""
        for code in device_code.fat_binaries(wheel.module.read_bytes()):  # cuobjdump cannot open a Windows module.
            with tempfile.NamedTemporaryFile(suffix=".fatbin") as file:
                Path(file.name).write_bytes(code)
                listing += _tool(compilers.cuobjdump(target.line), option, file.name)[1]
        found = Counter(re.findall(r"sm_(\d+[af]?)\.(?:cubin|ptx)", listing))
        # Each source file brings one image per architecture, so unequal counts mean that one was built differently.
        if set(found) != set(map(architectures.number, capabilities)) or len(set(found.values())) > 1:
            yield f"it has {kind} for {dict(found)}, and the matrix says {' '.join(capabilities)}"


def check_linkage(wheel: Wheel, target: Target) -> Problems:
    module = binary.read(wheel.module)
    if module.processor != target.processor:
        yield f"it is built for {module.processor}, not {target.processor}"
    for library in module.libraries:
        if not _SYSTEM_LIBRARY.fullmatch(library) and library != RUNTIME:
            yield f"it links {library}"
    for path in module.search_paths:
        yield f"it has the RPATH {path}"
    if module.exports != ["PyInit__C"]:
        yield f"it exports {', '.join(module.exports[:5]) or 'nothing'}, not just PyInit__C"
    if target.is_linux and module.glibc > tuple(map(int, target.glibc.split("."))):
        yield f"it needs glibc {'.'.join(map(str, module.glibc))}, above the floor of {target.glibc}"


def check_abi3(wheel: Wheel, target: Target) -> Problems:
    status, output = _tool(sys.executable, "-m", "abi3audit", "--strict", "--assume-minimum-abi3", "3.7", wheel.path)
    if status:
        yield f"abi3audit failed: {output}"


_CHECKS: list[Callable[[Wheel], Problems]] = [check_name, check_tags, check_contents, check_size, check_metadata]
_BINARY_CHECKS: list[Callable[[Wheel, Target], Problems]] = [
    check_record,
    check_architectures,
    check_linkage,
    check_abi3,
]


def audit(path: Path, target: Target | None) -> list[str]:
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(path) as archive:
        archive.extractall(folder)
        wheel = Wheel(path, Path(folder), target)
        problems = [problem for check in _CHECKS for problem in check(wheel)]
        if target and wheel.module.exists() and wheel.module.with_name("_build.json").exists():
            problems += [problem for check in _BINARY_CHECKS for problem in check(wheel, target)]
    return list(dict.fromkeys(problems))


def main(path: str, line: str, platform: str = "") -> None:
    problems = audit(Path(path), None if line == PURE else Target(LINES[line], platform))
    if problems:
        sys.exit("\n  ".join([f"fusedops: {Path(path).name} fails the audit:", *problems]))


if __name__ == "__main__":
    main(*sys.argv[1:])
