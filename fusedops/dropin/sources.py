"""The extensions that we serve, and how their sources are recognised."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path
from typing import NamedTuple, Sequence

from fusedops.dropin import PREBUILT_NAMES


class Extension(NamedTuple):
    name: str
    adapter: str  # The module of fusedops.dropin that has its functions.
    functions: dict[str, str]  # Its name for each, and ours.
    sources: dict[str, tuple[str, ...]]  # File name: digests of the revisions whose maths we implement.
    headers: dict[str, tuple[str, ...]]  # These lie beside the sources, whether or not the caller lists them.

    @property
    def package(self) -> str:
        """If set, the extension is imported, not loaded, by this package, which has the sources in src/."""
        return PREBUILT_NAMES.get(self.name, "")


# Revisions in order: stylegan3, stylegan2-ada-pytorch where it differs, R3GAN; and for the last two extensions,
# rosinality's latest, score_sde's copy, pixel2style2pixel's copy where it differs.
_LOADED = (
    Extension(
        "bias_act_plugin",
        "nvidia",
        {"bias_act": "bias_act"},
        {
            "bias_act.cpp": ("098512a270dc9887", "2ee5afb68dfb594a"),
            "bias_act.cu": ("ef0559f5a4d70be0", "a3bcc7f8c0d6122f"),
        },
        {"bias_act.h": ("029ec3eea64915bb",)},
    ),
    Extension(
        "upfirdn2d_plugin",
        "nvidia",
        {"upfirdn2d": "upfirdn2d"},
        {
            "upfirdn2d.cpp": ("9397381583b7a1d0", "dfc55706437ab01e", "48d202415d99d870"),
            "upfirdn2d.cu": ("88cd39316c24152a", "2213255adae2d716", "d17d460defa22d8d"),
        },
        {"upfirdn2d.h": ("f8d53b4e4def6343",)},
    ),
    Extension(
        "filtered_lrelu_plugin",
        "nvidia",
        {"filtered_lrelu": "filtered_lrelu", "filtered_lrelu_act_": "filtered_lrelu_act_"},
        {
            "filtered_lrelu.cpp": ("467c7e0d54ec38e3",),
            "filtered_lrelu_wr.cu": ("3bf8bdcc1667b53e",),
            "filtered_lrelu_rd.cu": ("3e81e7a49a6dbd29",),
            "filtered_lrelu_ns.cu": ("e26ed4784871cc1c",),
        },
        {"filtered_lrelu.h": ("0d8b4f4550cb1c57",), "filtered_lrelu.cu": ("c821269894245f54",)},
    ),
    Extension(
        "fused",
        "rosinality",
        {"fused_bias_act": "fused_bias_act"},
        {
            "fused_bias_act.cpp": ("c84657808c2686a3", "4d16392110b10272"),
            "fused_bias_act_kernel.cu": ("e7560e0c09fc211e", "efb3a0825f4f245e"),
        },
        {},
    ),
    Extension(
        "upfirdn2d",
        "rosinality",
        {"upfirdn2d": "upfirdn2d"},
        {
            "upfirdn2d.cpp": ("866773b9b1abcca5", "71e27fa16b36f376"),
            "upfirdn2d_kernel.cu": ("ebaa36b454846452", "d54d621a30547f7b", "dd3a9a00539b4a9d"),
        },
        {},
    ),
)
_FUSED, _UPFIRDN2D = _LOADED[-2:]
EXTENSIONS = (
    *_LOADED,
    # BasicSR
    _FUSED._replace(name="fused_act_ext"),
    _UPFIRDN2D._replace(name="upfirdn2d_ext"),
    # imaginaire
    Extension(
        "bias_act_cuda",
        "nvidia",
        {"bias_act_cuda": "bias_act"},
        {"bias_act_cuda.cc": ("14477b8edfaf7c78",), "bias_act_cuda_kernel.cu": ("663d54276d0f0df6",)},
        {"bias_act_cuda.h": ("029ec3eea64915bb",)},
    ),
    Extension(
        "upfirdn2d_cuda",
        "nvidia",
        {"upfirdn2d_cuda": "upfirdn2d"},
        {"upfirdn2d_cuda.cc": ("5c590c4d6eccf105",), "upfirdn2d_cuda_kernel.cu": ("936a410b30a68b61",)},
        {"upfirdn2d_cuda.h": ("f8d53b4e4def6343",)},
    ),
)

_IGNORED = re.compile(r"//[^\r\n]*|/\*.*?\*/|\\(?:\r\n?|\n)|\s+", re.DOTALL)


def digest(content: bytes) -> str:
    """Fingerprint C++ source, ignoring comments, white space, line endings and a byte-order mark."""
    # Bytes that are not UTF-8 vanish with their comment, and change the digest anywhere else.
    code = _IGNORED.sub("", content.decode("utf-8-sig", errors="replace"))
    return hashlib.sha256(code.encode()).hexdigest()[:16]


def find_extension(name: str) -> Extension | None:
    return next((extension for extension in EXTENSIONS if extension.name == name), None)


def differences(extension: Extension, sources: Sequence[Path]) -> list[str] | None:
    """Describe each way in which `sources` are not a known revision. None if they only share the extension's name."""
    given = {path.name: path for path in sources}
    shared = [path for name, path in given.items() if name in extension.sources]
    if not shared:
        return None
    found = [f"{path} is not one of its files" for name, path in given.items() if name not in extension.sources]
    found += [f"{name} is not among the sources" for name in extension.sources if name not in given]
    headers = [shared[0].with_name(name) for name in extension.headers]
    known = {**extension.sources, **extension.headers}
    for path in shared + headers:
        try:
            if digest(path.read_bytes()) not in known[path.name]:
                found.append(f"{path} differs from every revision that fusedops knows")
        except OSError as error:
            found.append(f"{path} cannot be read ({error.strerror})")
    return found
