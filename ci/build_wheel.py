"""Build one wheel into wheelhouse/, audit it and smoke-test it. Tools and compilers are fetched and cached."""

import argparse
import sys
from pathlib import Path

import entry

from buildsys import matrix
from ci import container, targets, toolchain, wheels
from ci.shell import run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "line", choices=[*matrix.LINES, targets.PURE], help="a CUDA line, or the pure-Python wheel and the sdist"
    )
    parser.add_argument("--container", action="store_true", help="build with cibuildwheel, in Docker or Podman")
    parser.add_argument("--output", type=Path, default=wheels.WHEELHOUSE, metavar="DIR", help="instead of wheelhouse/")
    parser.add_argument("--install", action="store_true", help="then install it for the Python that was started")
    options = parser.parse_args()

    target, engine = None, None
    if options.line != targets.PURE:
        target = targets.native_target(matrix.LINES[options.line], options.container)
        # Whatever can refuse does so before torch is downloaded.
        engine = container.find_engine() if options.container else None
        if engine is None:
            toolchain.prepare(target)
    elif options.container:
        parser.error("the pure-Python wheel needs no container. Leave --container out.")
    wheel = wheels.build(target, options.output.absolute(), engine)
    print(f"{wheel} ({wheel.stat().st_size / 1e6:.1f} MB)")
    if options.install:
        pip = [entry.USERS_PYTHON, "-m", "pip"]
        # All our wheels have the same files, so any other must go first.
        run(*pip, "uninstall", "--yes", "fusedops", *(f"fusedops-{name}" for name in matrix.LINES), show="Successfully")
        run(*pip, "install", "--no-deps", wheel, show="Successfully")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
