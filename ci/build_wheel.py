"""Build one wheel into wheelhouse/, audit it and smoke-test it. Tools and compilers are fetched and cached."""

import argparse
import sys
from pathlib import Path

import entry

from ci import container, wheels
from fusedops.toolchain import architectures, compilers, targets
from fusedops.toolchain.commands import run
from fusedops.toolchain.lines import LINES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "line", choices=[*LINES, targets.PURE], help="a CUDA line, or the pure-Python wheel and the sdist"
    )
    parser.add_argument("--container", action="store_true", help="build with cibuildwheel, in Docker or Podman")
    parser.add_argument("--output", type=Path, metavar="DIR", help="instead of wheelhouse/")
    parser.add_argument(
        "--arch", metavar="LIST", help="a development build for these GPUs only, such as 9.0, in build/development/"
    )
    parser.add_argument("--install", action="store_true", help="then install it for the Python that was started")
    options = parser.parse_args()

    if options.arch is not None and (
        options.container or options.line == targets.PURE or not architectures.parse(options.arch).machine_code
    ):
        parser.error("--arch needs a CUDA line and a list such as 9.0, and does not go with --container.")

    target, engine = None, None
    if options.line != targets.PURE:
        target = targets.native_target(LINES[options.line], options.container)
        # Whatever can refuse does so before torch is downloaded.
        engine = container.find_engine() if options.container else None
        if engine is None:
            compilers.prepare(target)
    elif options.container:
        parser.error("the pure-Python wheel needs no container. Leave --container out.")
    if target and options.arch:
        wheel = wheels.build_for_development(
            target, options.arch, (options.output or wheels.DEVELOPMENT_FOLDER).absolute()
        )
    else:
        wheel = wheels.build(target, (options.output or wheels.WHEELHOUSE).absolute(), engine)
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
