"""Unpacks CUDA 11.8 from Debian 12's non-free packages, with no root. conda-forge and PyPI have no nvcc that old."""

from __future__ import annotations

import fnmatch
import hashlib
import os
import shutil
import subprocess
import tarfile
import tempfile
import urllib.request
from pathlib import Path
from typing import IO

from fusedops._settings import DEBIAN_MIRROR
from fusedops.toolchain.cache import cached
from fusedops.toolchain.errors import BuildError

_TOOLKIT = "pool/non-free/n/nvidia-cuda-toolkit/{}_11.8.89~11.8.0-5~deb12u1_amd64.deb"
# Each file of the archive, with its SHA-256.
PACKAGES = {
    _TOOLKIT.format("nvidia-cuda-toolkit"): "d1156026e704fe0368b6295db06224ed00a727966fb13454f34e3f3102db0457",
    _TOOLKIT.format("nvidia-cuda-dev"): "dc63bf2fb94aaaf903e9bad0c35f631266077d016b34329ec7af456bd7fed5ec",
    _TOOLKIT.format("libcudart11.0"): "6c0e4052f5cb7ffcd70989110ed51af7c506ff7dc60d49900ae316ac9abaee29",
    "pool/main/libt/libthrust/libthrust-dev_1.17.2-2_all.deb": (
        "6dfec6791b9e7de6fa556555c9295ccab79efbf02793f78330c818cd84c260ff"
    ),
    "pool/main/c/cub/libcub-dev_1.17.2-2_all.deb": "4a45bb1201d1cb96606574a3175d7bbed8a18f502e5ec679a0684835b74239a0",
    "pool/main/libc/libcudacxx/libcu++-dev_1.8.1-2_all.deb": (
        "76b27664a8b8c67b660c23056fe838080a8c6bf8725154805676f12d672b31c0"
    ),
}
# From a folder of Debian's: the files that we take, and their folder in NVIDIA's layout.
_PLACES = (
    ("./usr/bin/", ("bin2c", "cudafe++", "cuobjdump", "fatbinary", "nvdisasm", "nvlink", "ptxas"), "bin"),
    ("./usr/lib/nvidia-cuda-toolkit/bin/", ("nvcc", "cicc", "crt/*"), "bin"),
    ("./usr/lib/nvidia-cuda-toolkit/libdevice/", ("*",), "libdevice"),
    ("./usr/lib/x86_64-linux-gnu/", ("libcudart*", "libcudadevrt.a", "libculibos.a", "stubs/*"), "lib64"),
    ("./usr/include/", ("*",), "include"),
)
_PROFILE = """TOP = $(_HERE_)/..
NVVMIR_LIBRARY_DIR = $(TOP)/libdevice
PATH += $(_HERE_):
INCLUDES += "-I$(TOP)/include" $(_SPACE_)
LIBRARIES =+ $(_SPACE_) "-L$(TOP)/lib64/stubs" "-L$(TOP)/lib64"
"""


def _refusal(cause: str) -> BuildError:
    return BuildError(
        f"nvcc 11.8 comes from Debian's packages, and {cause}.",
        f"set {DEBIAN_MIRROR.name} to the URL of any of Debian's mirrors, which ends in /debian. It need not be a "
        "Debian system.",
    )


def mirrors() -> list[str]:
    """The one that the user names, or else those that this system's apt uses."""
    if DEBIAN_MIRROR.text():
        return [DEBIAN_MIRROR.text().strip().rstrip("/")]
    command = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    listed = (
        subprocess.run(command, capture_output=True, text=True, check=False).stdout if shutil.which("apt-get") else ""
    )
    found = [url.rstrip("/") for url in dict.fromkeys(listed.split()) if url.endswith("/debian/")]
    if not found:
        raise _refusal(f"this system has no Debian mirror, and {DEBIAN_MIRROR.name} is not set")
    return found


def _download(name: str, file: IO[bytes]) -> None:
    for mirror in mirrors():
        url, hashed = f"{mirror}/{name}", hashlib.sha256()
        file.seek(0)
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                for chunk in iter(lambda: response.read(1 << 20), b""):
                    hashed.update(chunk)
                    file.write(chunk)
            if hashed.hexdigest() == PACKAGES[name]:
                return
            cause = f"{url} does not have the expected checksum"
        except (OSError, ValueError) as error:
            cause = f"{url} could not be read ({error})"
    raise _refusal(cause)


def _unpack(package: IO[bytes], home: Path) -> None:
    """A .deb is an `ar` archive: 8 bytes, then each member after a header of 60, padded to an even length."""
    package.seek(8)
    header = package.read(60)
    while not header.startswith(b"data.tar"):
        package.seek((int(header[48:58]) + 1) // 2 * 2, os.SEEK_CUR)
        header = package.read(60)
    with tarfile.open(fileobj=package, mode="r|xz", bufsize=1 << 16) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            for folder, patterns, place in _PLACES:
                name = member.name[len(folder) :]
                if member.name.startswith(folder) and any(fnmatch.fnmatch(name, pattern) for pattern in patterns):
                    member.name = name
                    archive.extract(member, home / place)


def cuda_home() -> Path:
    return cached("cuda-11.8", (PACKAGES, _PLACES, _PROFILE), install_cuda)


def install_cuda(home: Path) -> None:
    home.mkdir()
    for name in PACKAGES:
        with tempfile.TemporaryFile(dir=home) as package:
            print(f"    {os.path.basename(name)}", flush=True)
            _download(name, package)
            _unpack(package, home)
    for runtime in list(home.glob("lib64/libcudart.so.*")):
        for name in ("libcudart.so", "libcudart.so.11.0"):
            runtime.with_name(name).symlink_to(runtime.name)
    (home / "bin" / "nvcc.profile").write_text(_PROFILE, encoding="ascii")
