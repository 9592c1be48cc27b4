"""The make rules in which compilers list the files that they have read."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Iterable


def parse(rule: bytes) -> list[str]:
    words = re.findall(r"(?:\\[ #]|\S)+", os.fsdecode(rule).replace("\\\n", " "))
    files = [word for word, after in zip(words, [*words[1:], ""]) if not word.endswith(":") and after != ":"]
    return list(dict.fromkeys(re.sub(r"\\([ #])|\$(\$)", r"\1\2", file) for file in files))


def read(file: Path) -> list[str]:
    return parse(file.read_bytes())


def write(file: Path, target: str, files: Iterable[str]) -> None:
    target, *escaped = (re.sub("([ #])", r"\\\1", path).replace("$", "$$") for path in (target, *files))
    file.write_bytes(os.fsencode(" \\\n ".join([f"{target}:", *escaped]) + "\n"))
