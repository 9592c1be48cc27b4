"""usage: python -m ci.windows.convert LINUX_WHEEL LINE FOLDER

Makes the Windows wheel from the Linux one. clang compiles the host side of csrc/ for MinGW, round the very fat binaries
that the Linux module has. Runs in the tools' environment; ci/build_wheel.py calls it.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from buildsys import ROOT
from ci import binary, device_code
from ci.windows import tools
from fusedops.toolchain import compilers
from fusedops.toolchain.commands import run
from fusedops.toolchain.errors import BuildError
from fusedops.toolchain.lines import LINES, Line

# Windows keeps one library of a name in a process. Under its own name, NVIDIA's would be torch's copy, of any release.
RUNTIME = "fusedops_cudart.dll"
RUNTIME_LICENSE = "fusedops_cudart.license.txt"
_KERNEL = rb"_ZN8fusedops\w+"


def common_flags(line: Line) -> list[str]:
    """Without exceptions, the module needs no C++ run-time library."""
    headers = (f"-isystem{folder}" for folder in sorted(tools.cuda(line).glob("nvidia/*/include")))
    return ["-std=c++17", "-O2", "-DNDEBUG", "-fno-exceptions", f"-I{ROOT / 'csrc'}", *headers]


def host_side_flags(line: Line) -> list[str]:
    """For a .cu file. The version chooses how its kernels are registered with the runtime."""
    flags = ["-xcuda", "--cuda-host-only", "-nocudainc", "-nocudalib", f"-include{Path(__file__).parent}/host_side.h"]
    # clang takes a release that it does not know for one from before CUDA 9.2. Nothing has changed here since 10.1.
    version = "-target-sdk-version={}.{}".format(*min(line.release, (12, 1)))
    return [*flags, "-Xclang", version, "-Xclang", "-fcuda-allow-variadic-functions"]


def _compile(line: Line, fat_binaries: list[bytes], scratch: Path) -> list[Path]:
    sources = sorted(path.as_posix() for pattern in ("*.cu", "*.cpp") for path in (ROOT / "csrc").rglob(pattern))
    kernels = dict(zip((source for source in sources if source.endswith(".cu")), fat_binaries, strict=True))
    python = ["-DPy_LIMITED_API=0x03070000", "-DMS_WIN64", f"-isystem{tools.python('3.7') / 'include'}"]
    common = [*tools.clang(), *common_flags(line), *python]

    def compile_one(index: int, source: str) -> Path:
        flags, target, code = [], scratch / f"{index}.obj", scratch / f"{index}.fatbin"
        if source in kernels:
            code.write_bytes(kernels[source])
            flags = [*host_side_flags(line), "-Xclang", "-fcuda-include-gpubinary", "-Xclang", str(code)]
        run(*common, *flags, "-c", source, "-o", target)
        return target

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(compile_one, range(len(sources)), sources))


def _link(objects: list[Path], runtime: Path, module: Path, scratch: Path) -> None:
    (scratch / "cudart.def").write_text("\n".join(["EXPORTS", *binary.read(runtime).exports, ""]), encoding="ascii")
    run(tools.gnu("dlltool"), "-d", "cudart.def", "-D", RUNTIME, "-l", "cudart.a", "-t", "cudart", cwd=scratch)
    options = ["-shared", "-static", "-s", "-Wl,--no-insert-timestamp,--disable-auto-image-base"]
    libraries = [scratch / "cudart.a", tools.python("3.7") / "libs" / "python3.lib"]
    run(tools.gnu("gcc"), *options, *objects, *libraries, "-o", module)


def _check_kernel_names(line: Line, linux_module: Path, module: Path) -> None:
    """The two compilers spell a few types differently, `int64_t` among them, and the runtime finds a kernel by name."""
    listing = subprocess.check_output([compilers.cuobjdump(line), "--dump-resource-usage", linux_module])
    compiled = set(re.findall(rb"Function (%s):" % _KERNEL, listing))
    registered = set(re.findall(rb"\0(%s)(?=\0)" % _KERNEL, module.read_bytes()))
    if compiled != registered or not compiled:
        raise BuildError(
            f"nvcc and clang name the kernels differently: {sorted(compiled ^ registered)[:4]}.",
            "keep 64-bit integer types out of the kernels' template arguments and parameter types.",
        )


def convert(linux_wheel: Path, line: Line, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        run(sys.executable, "-m", "wheel", "unpack", "--dest", scratch / "unpacked", linux_wheel, show="Error")
        root = next((scratch / "unpacked").iterdir())
        package, runtime = root / "fusedops", next(tools.cuda(line).rglob("cudart64_*.dll"))
        linux_module = (package / "_C.abi3.so").rename(scratch / "linux.so")
        objects = _compile(line, device_code.fat_binaries(linux_module.read_bytes()), scratch)
        _link(objects, runtime, package / "_C.pyd", scratch)
        _check_kernel_names(line, linux_module, package / "_C.pyd")
        shutil.copyfile(runtime, package / RUNTIME)
        license_file = next(tools.cuda(line).glob("nvidia_cuda_runtime*/**/License.txt"))
        shutil.copyfile(license_file, package / RUNTIME_LICENSE)
        tags = next(root.glob("*.dist-info/WHEEL"))
        tags.write_text(re.sub(r"(Tag: .*\n)+", "Tag: cp37-abi3-win_amd64\n", tags.read_text("utf-8")), "utf-8")
        folder.mkdir(parents=True, exist_ok=True)
        run(sys.executable, "-m", "wheel", "pack", "--dest-dir", folder, root, show="Error")


if __name__ == "__main__":
    convert(Path(sys.argv[1]), LINES[sys.argv[2]], Path(sys.argv[3]))
