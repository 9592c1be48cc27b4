"""setuptools' build backend, with two changes.

The sdist is always called `fusedops` and needs no toolkit. A CUDA wheel asks for torch only if none is installed,
and only after the toolkit has proved to work, so a machine that cannot build finds out before it downloads gigabytes.
"""

from __future__ import annotations

import os
from typing import Any
from unittest import mock

from setuptools import build_meta
from setuptools.build_meta import build_editable as build_editable
from setuptools.build_meta import build_wheel as build_wheel
from setuptools.build_meta import prepare_metadata_for_build_editable as prepare_metadata_for_build_editable
from setuptools.build_meta import prepare_metadata_for_build_wheel as prepare_metadata_for_build_wheel

from buildsys import PURE, found_torch, is_pure
from fusedops.toolchain import toolkit


def get_requires_for_build_sdist(config_settings: Any = None) -> list[str]:
    return []


def build_sdist(sdist_directory: str, config_settings: Any = None) -> str:
    with mock.patch.dict(os.environ, {PURE.name: "1"}):
        return str(build_meta.build_sdist(sdist_directory, config_settings))


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    if is_pure():
        return []
    toolkit.find_working()
    return [*found_torch.requirements(), "ninja"]


get_requires_for_build_editable = get_requires_for_build_wheel
