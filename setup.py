"""Declares the distribution: `fusedops-cuXYZ` with one CUDA extension, or with FUSEDOPS_PURE=1 plain `fusedops`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from setuptools import find_packages, setup

import buildsys
from buildsys import found_torch
from fusedops.toolchain import conda, toolkit


def cuda_options() -> dict[str, Any]:
    found = toolkit.find_working()  # Before torch is imported, so that a bad toolkit is reported at once.
    found_torch.make_importable()

    from torch.utils.cpp_extension import CUDAExtension

    from buildsys import extension

    extension.detach_from_torch(found)
    sources = sorted(path.as_posix() for pattern in ("*.cu", "*.cpp") for path in Path("csrc").rglob(pattern))
    return {
        "name": f"fusedops-{found.line}",
        "ext_modules": [extension.configure(CUDAExtension("fusedops._C", sources), found)],
        "cmdclass": {"build_ext": extension.command_for(found)},
        "options": {"bdist_wheel": {"py_limited_api": "cp37"}},
    }


setup(
    version=buildsys.version(),
    description="Prebuilt CUDA kernels for StyleGAN-family PyTorch ops: no compiler needed, on the torch you have",
    long_description=buildsys.long_description(),
    long_description_content_type="text/markdown",
    license="MIT",
    license_files=["LICENSE"],
    classifiers=["Environment :: GPU :: NVIDIA CUDA", "Programming Language :: Python :: 3", "Typing :: Typed"],
    packages=[
        *find_packages(include=["fusedops", "fusedops.*"]),
        "fusedops.builder.scripts",
        "fusedops.builder.startup",
        "fusedops.dropin.startup",
    ],
    package_data={
        "fusedops": ["py.typed"],
        "fusedops.builder": ["headers/*.h", "headers/*/*.h", "headers/*/*/*.h"],
        "fusedops.dropin.repairs": ["removed.txt"],
        "fusedops.dropin.startup": ["bin/*"],
    },
    python_requires=">=3.7",
    install_requires=["torch"],  # No bounds: pip must never have a reason to replace the user's torch.
    extras_require={"build": list(conda.REQUIREMENTS)},
    entry_points={"console_scripts": ["fusedops = fusedops.cli:main"]},
    **({"name": "fusedops"} if buildsys.is_pure() else cuda_options()),
)
