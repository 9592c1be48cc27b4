"""The logic of .github/workflows/release.yml."""

import argparse
import hashlib
import json
import shutil
from pathlib import Path

import entry  # noqa: F401

from buildsys import version
from ci import matrix
from fusedops.toolchain import targets
from fusedops.toolchain.errors import BuildError
from fusedops.toolchain.lines import LINES, Line

_TESTED_ON = ("oldest", "newest")


def _windows_packages(line: Line) -> str:
    """The parts of NVIDIA's installer that we need, as JSON. CUDA 13 splits the compiler further."""
    return json.dumps(["nvcc", "cudart", "cuobjdump", *(["crt", "nvvm"] if line.release >= (13, 0) else [])])


def plan(ref: str) -> dict[str, object]:
    """Return the workflow's matrices. `ref` is the git ref that the workflow runs on."""
    tag = ref.removeprefix("refs/tags/")
    if tag != ref and tag != f"v{version()}":
        raise BuildError(
            f"the tag is {tag!r}, but fusedops/__init__.py says {version()}.",
            f"delete the tag, and push v{version()} or change the version first.",
        )
    builds = [
        {
            "line": target.line.name,
            "platform": target.platform,
            "runner": matrix.DATA["platforms"][target.platform]["runner"],
            "toolkit": target.line.toolkit,
            "packages": _windows_packages(target.line),
        }
        for target in targets.all_targets()
    ]
    builds.append(
        {"line": targets.PURE, "platform": "any", "runner": matrix.DATA["platforms"]["linux-x86_64"]["runner"]}
    )
    return {
        "builds": builds,
        "tests": [{**build, "environment": name} for build in builds for name in _TESTED_ON],
        "gpu_lines": [line.name for line in LINES.values() if "linux-x86_64" in line.platforms],
        "projects": sorted(set(_expected_files().values())),
    }


def _expected_files() -> dict[str, str]:
    """A pattern for each file of a release, and the project that it is published to."""
    files = {f"fusedops-{version()}.tar.gz": "fusedops", f"fusedops-{version()}-py3-none-any.whl": "fusedops"}
    for target in targets.all_targets():
        name = target.line.name
        files[f"fusedops_{name}-{version()}-cp37-abi3-*{target.platform_tag}*.whl"] = f"fusedops-{name}"
    return files


def collect(source: Path, destination: Path) -> None:
    """Sort exactly the expected files into a folder per project, and write their checksums.

    Anything else stops the release. That includes an sdist under a -cuXYZ name, which pip would try to compile.
    """
    found = {pattern: sorted(source.rglob(pattern)) for pattern in _expected_files()}
    problems = [f"{len(paths)} files match {pattern}" for pattern, paths in found.items() if len(paths) != 1]
    known = {path for paths in found.values() for path in paths}
    problems += [f"{path.name} is unexpected" for path in source.rglob("*") if path.is_file() and path not in known]
    if problems:
        raise BuildError(f"{source} is not one release: {'; '.join(problems)}.", "rerun the builds that are missing.")
    sums = []
    for pattern, project in _expected_files().items():
        (path,) = found[pattern]
        (destination / project).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, destination / project)
        sums.append(f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n")
    (destination / "SHA256SUMS").write_text("".join(sums), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("plan", help="check the tag and print the matrices as step outputs").add_argument("ref")
    collecting = commands.add_parser("collect", help="check that a release is whole, and sort it by project")
    collecting.add_argument("source", type=Path)
    collecting.add_argument("destination", type=Path)
    options = parser.parse_args()
    if options.command == "plan":
        for name, value in plan(options.ref).items():
            print(f"{name}={json.dumps(value)}")
    else:
        collect(options.source, options.destination)


if __name__ == "__main__":
    main()
