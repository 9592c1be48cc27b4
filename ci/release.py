"""The logic of .github/workflows/release.yml."""

from __future__ import annotations

import argparse
import hashlib
import json
import shutil
from pathlib import Path
from typing import Any, NamedTuple

import entry  # noqa: F401

from buildsys import version
from ci import device_code, matrix, wheels
from fusedops.toolchain import targets
from fusedops.toolchain.commands import run
from fusedops.toolchain.errors import BuildError
from fusedops.toolchain.lines import LINES
from fusedops.toolchain.targets import Target

_TESTED_ON = ("oldest", "newest")
_WINE = "wine"


def _platform(target: Target | None) -> dict[str, Any]:
    return dict(matrix.DATA["platforms"][target.platform]) if target else {}


def plan(ref: str) -> dict[str, object]:
    """Return the workflow's matrices. `ref` is the git ref that the workflow runs on."""
    tag = ref.removeprefix("refs/tags/")
    if tag != ref and tag != f"v{version()}":
        raise BuildError(
            f"the tag is {tag!r}, but fusedops/__init__.py says {version()}.",
            f"delete the tag, and push v{version()} or change the version first.",
        )
    builds = [
        {"line": target.line.name, "platform": target.platform, "runner": _platform(target)["runner"]}
        for target in targets.all_targets()
    ]
    builds.append(
        {"line": targets.PURE, "platform": "any", "runner": matrix.DATA["platforms"]["linux-x86_64"]["runner"]}
    )
    builders = {name: place["builder"] for name, place in matrix.DATA["platforms"].items() if "builder" in place}
    return {
        "builds": [{**build, "runner": builders.get(build["platform"], build["runner"])} for build in builds],
        "tests": [{**build, "environment": name} for build in builds for name in _TESTED_ON],
        "gpu_lines": [line.name for line in LINES.values() if "linux-x86_64" in line.platforms],
        "windows_lines": [line.name for line in LINES.values() if targets.WINDOWS in line.platforms],
        "projects": sorted({file.project for file in _expected_files()}),
    }


class _File(NamedTuple):
    pattern: str
    project: str  # To which it is published.
    tests: tuple[str, ...]  # That it must have passed.
    target: Target | None = None


def _wheel_of(target: Target) -> _File:
    name, tests = target.line.name, _TESTED_ON if target.is_linux else (*_TESTED_ON, _WINE)
    return _File(
        f"fusedops_{name}-{version()}-cp37-abi3-*{target.platform_tag}*.whl", f"fusedops-{name}", tests, target
    )


def _expected_files() -> list[_File]:
    sdist, pure = f"fusedops-{version()}.tar.gz", f"fusedops-{version()}-py3-none-any.whl"
    return [_File(sdist, "fusedops", ()), _File(pure, "fusedops", _TESTED_ON), *map(_wheel_of, targets.all_targets())]


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def mark_passed(wheel: Path, test: str, folder: Path) -> None:
    """The mark is named after the wheel's bytes, so that it cannot vouch for a wheel that was built again."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{_digest(wheel)}.{test}").write_text(wheel.name, encoding="utf-8")


def _obstacle(file: _File, source: Path, marks: Path | None) -> str | None:
    paths = sorted(source.rglob(file.pattern))
    if len(paths) != 1:
        return f"{len(paths)} files match {file.pattern}"
    failed = [test for test in file.tests if marks and not any(marks.rglob(f"{_digest(paths[0])}.{test}"))]
    if failed:
        return f"{paths[0].name} has not passed the tests on {' and '.join(failed)}"
    if file.target and not file.target.is_linux:
        twins = source.rglob(_wheel_of(file.target._replace(platform="linux-x86_64")).pattern)
        if any(device_code.of_wheel(twin) != device_code.of_wheel(paths[0]) for twin in twins):
            return f"{paths[0].name} does not have the Linux wheel's device code"
    return None


def collect(source: Path, destination: Path, marks: Path | None = None) -> None:
    """Sort the expected files into a folder per project, and write their checksums and a note on what is missing.

    Only an optional platform's wheel may be left out. An unexpected file stops the release: an sdist under a -cuXYZ
    name, for one, would make pip try to compile it.
    """
    files = _expected_files()
    obstacles = [(file, why) for file in files if (why := _obstacle(file, source, marks))]
    problems = [why for file, why in obstacles if not _platform(file.target).get("optional")]
    known = {path for file in files for path in source.rglob(file.pattern)}
    problems += [f"{path.name} is unexpected" for path in source.rglob("*") if path.is_file() and path not in known]
    if problems:
        raise BuildError(f"{source} is not one release: {'; '.join(problems)}.", "rerun the builds that are missing.")
    sums = []
    for file in (file for file in files if all(file is not other for other, _ in obstacles)):
        path = next(source.rglob(file.pattern))
        (destination / file.project).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, destination / file.project)
        sums.append(f"{_digest(path)}  {path.name}\n")
    (destination / "SHA256SUMS").write_text("".join(sums), encoding="utf-8")
    missing = [(file.target, why) for file, why in obstacles if file.target]
    lines = [f"- No {target.line.name} wheel for {target.platform}: `{why}`.\n" for target, why in missing]
    notes = "".join(lines) or "This release has a wheel for every line and platform.\n"
    (destination / "NOTES.md").write_text(notes, encoding="utf-8")
    print(notes, end="")


def announce_command(folder: Path) -> list[str | Path]:
    """For GitHub's `gh`, which puts our note before the list of changes."""
    options: list[str | Path] = ["--verify-tag", "--generate-notes", "--notes-file", folder / "NOTES.md"]
    return ["gh", "release", "create", f"v{version()}", *options, *sorted(folder.glob("*/*")), folder / "SHA256SUMS"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("plan", help="check the tag and print the matrices as step outputs").add_argument("ref")
    passing = commands.add_parser("passed", help="leave a mark that a wheel has passed a test")
    passing.add_argument("wheel", type=Path)
    passing.add_argument("test", choices=[*_TESTED_ON, _WINE])
    passing.add_argument("marks", type=Path)
    collecting = commands.add_parser("collect", help="check that a release is whole, and sort it by project")
    collecting.add_argument("source", type=Path)
    collecting.add_argument("destination", type=Path)
    collecting.add_argument("--marks", type=Path, metavar="DIR", help="take only wheels that have passed their tests")
    commands.add_parser("announce", help="make the GitHub release").add_argument("folder", type=Path)
    options = parser.parse_args()
    if options.command == "plan":
        for name, value in plan(options.ref).items():
            print(f"{name}={json.dumps(value)}")
    elif options.command == "passed":
        mark_passed(wheels.named(options.wheel), options.test, options.marks)
    elif options.command == "collect":
        collect(options.source, options.destination, options.marks)
    else:
        run(*announce_command(options.folder))


if __name__ == "__main__":
    main()
