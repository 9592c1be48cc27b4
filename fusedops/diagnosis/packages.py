"""Finds the imports of a checkout that this Python cannot satisfy, and what to install for each."""

from __future__ import annotations

import ast
import importlib.util
import os
import sys
from pathlib import Path
from typing import Iterator

from fusedops.dropin import APEX_MODULES, PREBUILT_NAMES, apex_finder

# Where pip's name is not the module's. None is for a project that pip does not have under its own name.
_PIP_NAMES: dict[str, str | None] = {
    "absl": "absl-py",
    "apex": None,
    "attr": "attrs",
    "bs4": "beautifulsoup4",
    "caffe": None,
    "cleanfid": "clean-fid",
    "clip": None,
    "cv2": "opencv-python",
    "dateutil": "python-dateutil",
    "distutils": "setuptools",
    "dnnlib": None,
    "dotenv": "python-dotenv",
    "ffmpeg": "ffmpeg-python",
    "git": "GitPython",
    "google": "protobuf",
    "hydra": "hydra-core",
    "ignite": "pytorch-ignite",
    "IPython": "ipython",
    "mpl_toolkits": "matplotlib",
    "nvdiffrast": None,
    "open_clip": "open-clip-torch",
    "OpenGL": "PyOpenGL",
    "PIL": "pillow",
    "pkg_resources": "setuptools<81",
    "pydrive": "PyDrive",
    "pytorch3d": None,
    "pywt": "PyWavelets",
    "ruamel": "ruamel.yaml",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "skvideo": "scikit-video",
    "taming": "taming-transformers",
    "yaml": "PyYAML",
}
_SAME_NAMES = """
    accelerate albumentations basicsr click cog deepspeed diffusers dlib dominate easydict einops facexlib ftfy gdown
    gfpgan glfw gradio h5py imageio imageio_ffmpeg imgaug imgui jax joblib kornia lmdb lpips matplotlib ml_collections
    moviepy mrcfile ninja numba numpy omegaconf onnx onnxruntime packaging pandas plyfile psutil pyspng pytest
    pytorch_lightning realesrgan regex requests safetensors scipy seaborn setuptools six streamlit tensorboard
    tensorboardX tensorflow tensorflow_datasets tensorflow_gan tensorflow_hub termcolor timm torch torchaudio
    torchvision tqdm transformers trimesh wandb
""".split()  # noqa: SIM905
# What repositories call their own folders. A package of such a name on PyPI is not the one that they mean.
_LOCAL_NAMES = """
    base common config configs core criteria data dataset editing experiments helpers layers legacy lib libs losses
    metrics misc model models modules network networks op ops options scripts src test tests tools torch_utils train
    training util utils
""".split()  # noqa: SIM905
_OTHER_PLATFORMS = ("fcntl", "grp", "msvcrt", "pwd", "resource", "termios", "winreg", "_winapi")


def imported(nodes: list[ast.AST]) -> Iterator[tuple[str, int]]:
    """The top-level name and the line of each absolute import."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((alias.name.partition(".")[0], node.lineno) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            # A repair lends these two names, so that setuptools need not be replaced.
            others = {alias.name for alias in node.names} - {"parse_version", "packaging"}
            if node.module != "pkg_resources" or others:
                yield node.module.partition(".")[0], node.lineno


def is_local(name: str, file: Path, root: Path) -> bool:
    """Whether a module of this name lies beside the file, or beside a folder above it in the checkout."""
    folders = [root / parent for parent in file.relative_to(root).parents]
    above = [root.resolve(), *root.resolve().parents]  # `root` may be only a part of a repository.
    folders += above[: next((count for count, folder in enumerate(above, 1) if (folder / ".git").exists()), 0)]
    return any(os.path.isdir(folder / name) or os.path.isfile(folder / f"{name}.py") for folder in folders)


def is_available(name: str) -> bool:
    served = (*APEX_MODULES, *PREBUILT_NAMES, *_OTHER_PLATFORMS, *["apex"] * apex_finder.is_on())
    return name in served or name in sys.modules or importlib.util.find_spec(name) is not None


def how_to_install(name: str) -> dict[str, object]:
    """A guess may be a stranger's package, since anyone can register a name."""
    if name.startswith("_") or name.lower() in _LOCAL_NAMES:
        return {"pip": None, "pip_is_guess": False}
    is_known = name in _PIP_NAMES or name in _SAME_NAMES
    return {"pip": _PIP_NAMES.get(name, name.replace("_", "-")), "pip_is_guess": not is_known}
