"""Run the container route with Podman and no registry, and compare its wheel with the one built without a container.

The base image is a stand-in that is put together from conda-forge: manylinux_2_28's layout and its glibc.
"""

from __future__ import annotations

import argparse
import os
import shutil
import ssl
import sys
import tarfile
import tempfile
from pathlib import Path

import entry  # noqa: F401

from buildsys import found_torch
from ci import container, device_code, environments, matrix, wheels
from fusedops.toolchain import cache, conda, targets
from fusedops.toolchain.commands import run, step
from fusedops.toolchain.errors import BuildError
from fusedops.toolchain.lines import LINES

_BASE = "localhost/fusedops-stand-in-base"
_PREFIX = f"opt/python/{container.PYTHON}-{container.PYTHON}"
_CERTIFICATES = "etc/certificates.pem"
_PACKAGES = ("bash", "coreutils", "tar", "which", "pip", "libstdcxx")
# These work where the engine has no network of its own and cannot raise a limit, as within another container.
_ENGINE_SETTINGS = """\
[containers]
netns = "host"
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
"""


def _assemble(root: Path, target: targets.Target) -> None:
    prefix, python = root / _PREFIX, matrix.DATA["environments"]["current"]["python"]
    sysroot = {"x86_64": "sysroot_linux-64", "aarch64": "sysroot_linux-aarch64"}[target.processor]
    conda.install_packages(prefix, [f"python={python}", f"{sysroot}=2.28", *_PACKAGES])
    run(prefix / "bin" / "python", "-m", "pip", "install", "build", "auditwheel", "patchelf", show="Successfully")
    # The build's torch, from wherever this machine's pip gets it.
    download = ["download", "--dest", str(root / "opt" / "wheels"), *found_torch.PINNED]
    run(prefix / "bin" / "python", "-m", "pip", *download, show="Saved")
    for script in (prefix / "bin").iterdir():
        content = script.read_bytes() if script.is_file() and not script.is_symlink() else b""
        if content.startswith(b"#!"):
            script.unlink()  # It may be a hard link into the package cache.
            script.write_bytes(content.replace(os.fsencode(root), b""))
            script.chmod(0o755)
    for folder in ("etc", "root", "tmp", "usr"):
        (root / folder).mkdir()
    (prefix / "bin" / "sh").symlink_to("bash")
    libraries = f"/{_PREFIX}/{target.processor}-conda-linux-gnu/sysroot/lib64"
    for name in ("libstdc++.so.6", "libgcc_s.so.1"):  # A manylinux wheel, such as torch, takes these from the system.
        (root / libraries[1:] / name).symlink_to(f"/{_PREFIX}/lib/{name}")
    links = {"bin": f"/{_PREFIX}/bin", "usr/bin": "/bin", "lib": libraries, "lib64": libraries, "usr/lib64": libraries}
    for link, place in {
        **links,
        "opt/python/cp39-cp39": f"/{_PREFIX}",
    }.items():  # cibuildwheel's helper is that Python.
        (root / link).symlink_to(place)
    shutil.copyfile(ssl.get_default_verify_paths().cafile, root / _CERTIFICATES)


def _import_base(target: targets.Target, scratch: Path) -> None:
    root = cache.cached("stand-in-base", (_PACKAGES, found_torch.PINNED), lambda folder: _assemble(folder, target))
    variables = {"PATH": "/bin", "PIP_FIND_LINKS": "/opt/wheels", "LANG": "C.UTF-8"}
    variables.update(dict.fromkeys(("SSL_CERT_FILE", "PIP_CERT"), f"/{_CERTIFICATES}"))
    with step("Importing the stand-in base"):
        with tarfile.open(scratch / "base.tar", "w") as archive:
            archive.add(root, ".")
        changes = [f"--change=ENV {name}={value}" for name, value in variables.items()]
        run("podman", "import", "--quiet", *changes, scratch / "base.tar", _BASE)


def _use_private_engine(scratch: Path) -> None:
    """The user's own images and settings stay as they are."""
    storage = f'[storage]\ndriver = "overlay"\ngraphroot = "{scratch}/images"\nrunroot = "{scratch}/run"\n'
    for name, text in {"CONTAINERS_CONF": _ENGINE_SETTINGS, "CONTAINERS_STORAGE_CONF": storage}.items():
        (scratch / name).write_text(text, encoding="utf-8")
        os.environ[name] = str(scratch / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("line", nargs="?", default="cu121", choices=LINES)
    target = targets.native_target(LINES[parser.parse_args().line])
    if not (shutil.which("podman") and shutil.which("runc")):
        raise BuildError("this needs Podman and runc, and one is not on PATH.", "apt-get install podman runc.")
    environments.tools()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        _use_private_engine(scratch)
        try:
            _import_base(target, scratch)
            inside = wheels.build(target, scratch / "inside", container.build_image(target, "podman", _BASE))
        finally:
            run("podman", "rmi", "--all", "--force", show="Untagged")
        outside = wheels.build(target, scratch / "outside")
        if inside.name != outside.name or device_code.of_wheel(inside) != device_code.of_wheel(outside):
            sys.exit(f"fusedops: the container's {inside.name} differs from {outside.name} in name or machine code.")
        print(f"{inside.name} has the same machine code with a container and without.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
