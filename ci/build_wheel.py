"""Build one wheel into wheelhouse/, audit it and smoke-test it. Tools and compilers are fetched and cached."""

import argparse
import sys
import tempfile
from pathlib import Path

import entry

from ci import container, wheels
from fusedops.toolchain import architectures, compilers, driver, targets
from fusedops.toolchain.commands import run
from fusedops.toolchain.lines import LINES


def _fit_to_this_machine(options: argparse.Namespace) -> None:
    """Fills in the line if none is named, and the GPUs that `native` stands for."""
    found = driver.describe() or {"cuda": None, "gpus": []}
    gpus = [gpu["capability"] for gpu in found["gpus"]]
    if gpus and (options.arch or "").lower() == "native":
        options.arch = " ".join(sorted(set(gpus)))
    if options.line is None:
        wanted = architectures.parse(options.arch).machine_code if options.arch else gpus
        platform = "linux-x86_64" if options.platform == targets.WINDOWS else targets.native_platform(options.container)
        options.line = targets.line_for(wanted, found["cuda"], platform).name
        print(f"Building {options.line}. docs/install.md says which machines each line suits.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "line",
        nargs="?",
        choices=[*LINES, targets.PURE],
        help="a CUDA line, or the pure-Python wheel and the sdist; default: the line that suits this driver and GPU",
    )
    parser.add_argument("--container", action="store_true", help="build with cibuildwheel, in Docker or Podman")
    parser.add_argument("--base", metavar="IMAGE", help="the manylinux image to which --container adds the toolkit")
    parser.add_argument("--output", type=Path, metavar="DIR", help="instead of wheelhouse/")
    parser.add_argument(
        "--arch",
        metavar="LIST",
        help="a development build for these GPUs only, such as 9.0 or native, in build/development/",
    )
    parser.add_argument("--install", action="store_true", help="then install it for the Python that was started")
    parser.add_argument("--platform", type=str.lower, help=f"{targets.WINDOWS}, to build its wheel on Linux")
    options = parser.parse_args()
    _fit_to_this_machine(options)

    if options.arch is not None and (
        options.container or options.line == targets.PURE or not architectures.parse(options.arch).machine_code
    ):
        parser.error("--arch needs a CUDA line and a list such as 9.0, and does not go with --container.")
    if options.base and not options.container:
        parser.error("--base needs --container.")
    native, for_windows = targets.native_platform(options.container), options.platform == targets.WINDOWS
    if options.platform not in (None, native, targets.WINDOWS) or (for_windows and native == "linux-aarch64"):
        parser.error(f"this machine is {native}. The only cross build is for {targets.WINDOWS}, from linux-x86_64.")
    if for_windows and (options.install or options.line == targets.PURE):
        parser.error(f"--platform {targets.WINDOWS} needs a CUDA line, and does not go with --install.")

    target, image = None, None
    if options.line != targets.PURE:
        target = targets.native_target(LINES[options.line], options.container)
        # Whatever can refuse does so before torch is downloaded.
        if options.container:
            image = container.build_image(target, container.find_engine(), options.base)
        else:
            compilers.prepare(target)
    elif options.container:
        parser.error("the pure-Python wheel needs no container. Leave --container out.")
    output = (options.output or (wheels.DEVELOPMENT_FOLDER if options.arch else wheels.WHEELHOUSE)).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) if for_windows else output
        if target and options.arch:
            wheel = wheels.build_for_development(target, options.arch, folder)
        else:
            wheel = wheels.build(target, folder, image)
        if target and for_windows:
            wheel = wheels.convert_for_windows(wheel, target.line, output, audit=not options.arch)
    print(f"{wheel} ({wheel.stat().st_size / 1e6:.1f} MB)")
    if options.install:
        pip = [entry.USERS_PYTHON, "-m", "pip"]
        # All our wheels have the same files, so any other must go first.
        run(*pip, "uninstall", "--yes", "fusedops", *(f"fusedops-{name}" for name in LINES), show="Successfully")
        run(*pip, "install", "--no-deps", wheel, show="Successfully")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
