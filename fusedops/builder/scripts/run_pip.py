"""usage: run_pip.py ARGUMENT...

Runs pip in the target's Python, such that it leaves torch and its companions as they are. pip has no setting for that.
So this steps in where pip has read the user's requirements, and where it reads a package's own.
"""

from __future__ import annotations

import functools
import importlib
import logging
import os
import re
import shutil
import sys
from pathlib import Path
from typing import Any

_COMPANIONS = ("torchvision", "torchaudio", "torchtext")
_OF_TORCH = re.compile(r"(nvidia|cuda)-.*|(pytorch-)?triton")  # If torch requires them.
_WITHOUT_TENSORFLOW = (
    "if only metrics need it, leave out the lines of TensorFlow and its relatives. Under `fusedops run`, a program "
    "that uses StyleGAN's ops starts without them."
)


def _pip(module: str) -> Any:
    return importlib.import_module(f"pip.{module}")


def _name(requirement: Any) -> str:
    return re.sub(r"[-_.]+", "-", requirement.name or "").lower()


def _versions_to_keep() -> dict[str, str]:
    """A companion that is for another torch is broken already, and may be replaced."""
    installed = _pip("_internal.metadata").get_default_environment()
    torch = installed.get_distribution("torch")
    if torch is None:
        return {}
    kept = {
        "torch": torch,
        **{name: installed.get_distribution(name) for name in os.getenv("FUSEDOPS_KEEP", "").split()},
    }
    for name in _COMPANIONS:
        companion = installed.get_distribution(name)
        pins = [each for each in companion.iter_dependencies() if _name(each) == "torch"] if companion else []
        if all(pin.specifier.contains(str(torch.version), prereleases=True) for pin in pins):
            kept[name] = companion
    pending = [(torch, ())]
    for package, extras in pending:
        for each in package.iter_dependencies(extras) if package else ():
            if _OF_TORCH.fullmatch(_name(each)) and _name(each) not in kept:
                kept[_name(each)] = installed.get_distribution(_name(each))
                pending.append((kept[_name(each)], tuple(each.extras)))
    return {name: str(package.version) for name, package in kept.items() if package}


@functools.lru_cache(maxsize=None)
def _say(text: str) -> None:
    """Once. This script cannot import fusedops' logger."""
    print(f"fusedops: {text}", file=sys.stderr, flush=True)


class _Keeper(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._kept = _versions_to_keep()
        self._pins: list[Any] = []
        self._finder: Any = None
        self._last_collected, self._errors = "", ""

    def _is_met(self, wanted: Any) -> bool:
        return not wanted.link and wanted.specifier.contains(self._kept[_name(wanted)], prereleases=True)

    def _drop(self, wanted: Any, whose: str) -> bool:
        """Returns whether nothing is left of the requirement."""
        name = _name(wanted)
        if name in self._kept:
            if not self._is_met(wanted):
                _say(f"dropped {whose} {wanted.link or wanted.req}, and kept your {name} {self._kept[name]}.")
            return True
        if name in _COMPANIONS and wanted.specifier and self._kept:
            _say(f"dropped {whose} {wanted.req}, for the {name} that fits your torch {self._kept['torch']}.")
            wanted.req.specifier = type(wanted.specifier)()
        return False

    def _is_binding(self, wanted: Any, package: Any) -> bool:
        """Whether pip should look for another version of the package instead. A compiled wheel means its pin, and so
        does one that wants something later. A source is built for the torch that is there."""
        if _name(package) in _COMPANIONS:
            return True
        if not (package.link and package.link.is_wheel) or package.original_link or package.is_pinned:
            return False
        parse = _pip("_vendor.packaging.version").parse
        floors = [parse(each.version.rstrip(".*")) for each in wanted.specifier if each.operator in (">=", ">", "~=")]
        is_too_old = any(floor > parse(self._kept[_name(wanted)]) for floor in floors)
        return is_too_old or not package.link.filename.endswith("-any.whl")

    def patch(self) -> None:
        commands = _pip("_internal.cli.req_command")
        read_all, read_dependency = commands.RequirementCommand.get_requirements, commands.install_req_from_req_string

        def get_requirements(command: Any, arguments: Any, options: Any, finder: Any, *rest: Any, **named: Any) -> Any:
            logging.getLogger().addHandler(self)  # pip has set up its own by now.
            found = read_all(command, arguments, options, finder, *rest, **named)
            found = [each for each in found if not (each.req and each.match_markers() and self._drop(each, "the pin"))]
            self._pins, self._finder = [each for each in found if each.req and each.is_pinned and not each.link], finder
            return found

        def dependency(line: str, comes_from: Any = None, *rest: Any, **named: Any) -> Any:
            wanted = read_dependency(line, comes_from, *rest, **named)
            name = _name(wanted)
            if name in self._kept and not self._is_met(wanted) and self._is_binding(wanted, comes_from):
                wanted.req.specifier &= f"=={self._kept[name]}"  # Nothing meets both.
            elif self._drop(wanted, f"{comes_from.name or 'its'}'s pin"):
                wanted.match_markers = lambda *_: False
            return wanted

        commands.RequirementCommand.get_requirements, commands.install_req_from_req_string = (
            get_requirements,
            dependency,
        )
        resolver = logging.getLogger("pip._internal.resolution.resolvelib.factory")
        resolver.addFilter(lambda record: not (str(record.msg).startswith("Ignoring") and self._is_kept(record.args)))

    def _is_kept(self, arguments: Any) -> bool:
        return re.sub(r"[-_.]+", "-", str(arguments[0])).lower() in self._kept

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR:
            self._errors += f" {record.getMessage()}"
        elif str(record.msg).startswith(("Collecting", "Processing")):
            self._last_collected = record.getMessage().partition(" (from")[0].rpartition("/")[2]

    def name_nearest_versions(self) -> None:
        """After a failure. pip stops at the first pin that it cannot have, so all are looked at."""
        logging.disable(logging.CRITICAL)
        python = "Python {}.{}".format(*sys.version_info)
        for pin in (pin for pin in self._pins if pin.match_markers() and not pin.constraint):
            candidates = self._finder.find_all_candidates(pin.name)
            own = [each for each in candidates if pin.specifier.contains(str(each.version), prereleases=True)]
            is_blamed = re.search(
                rf"(?i)(?<![\w-]){re.escape(pin.name)}(?!-?[a-z_])", f"{self._errors} {self._last_collected}"
            )
            if any(each.link.is_wheel for each in own) or (own and not is_blamed):
                continue
            wheels = [each for each in candidates if each.link.is_wheel]
            usable = sorted({each.version for each in wheels or ([] if own else candidates)})
            usable = [version for version in usable if not version.is_prerelease]
            wanted = _pip("_vendor.packaging.version").parse(next(iter(pin.specifier)).version.rstrip(".*"))
            nearest = [version for version in usable if version > wanted][:1] or usable[-1:]
            if nearest:
                lack = "has no wheel" if own else "cannot be had"
                _say(f"{pin.req} {lack} for {python}. The nearest version that will do is {pin.name}=={nearest[0]}.")
                if _name(pin).startswith("tensorflow"):
                    _say(_WITHOUT_TENSORFLOW)


def _stop_when_unpacked(destination: str) -> None:
    """For `fusedops build`, which wants the sources and runs their build itself."""

    def keep(requirement: Any, *_: Any, **__: Any) -> None:
        shutil.copytree(requirement.source_dir, destination, symlinks=True)
        inner = os.path.relpath(requirement.unpacked_source_directory, requirement.source_dir)
        Path(destination).with_name("project").write_text(inner, encoding="utf-8")
        sys.exit()

    _pip("_internal.req.req_install").InstallRequirement.load_pyproject_toml = keep


def main() -> int:
    if "FUSEDOPS_UNPACK" in os.environ:
        _stop_when_unpacked(os.environ["FUSEDOPS_UNPACK"])
    keeper = _Keeper()
    keeper.patch()
    status = int(_pip("_internal.cli.main").main(sys.argv[1:]))
    if status:
        keeper.name_nearest_versions()
    return status


if __name__ == "__main__":
    del sys.path[0]
    if os.environ.get("FUSEDOPS_PIP"):  # Ours, for an environment that has none, or one too old.
        sys.path.insert(0, os.environ.pop("FUSEDOPS_PIP"))
        importlib.import_module("pip")
        del sys.path[0]
    sys.exit(main())
