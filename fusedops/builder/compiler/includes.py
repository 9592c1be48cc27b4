"""Follows a source's #include lines through the project's own files.

It takes every line, whatever #if stands round it. So it may find too much, and never too little.
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple, Sequence

INCLUDE = re.compile(rb'(?m)(?:^|\r|\xef\xbb\xbf)[ \t]*#[ \t]*include(?:_next)?[ \t]*(?:[<"]([^>"\r\n]+)|(\w))')
_OF_TORCH = re.compile(r"(torch|ATen|c10|caffe2|THC?)/.*")


class Reach(NamedTuple):
    texts: dict[str, bytes]  # By the real path of each file.
    others: set[str]  # The headers that they name and that are not the project's.
    is_complete: bool  # Otherwise a macro names some header.

    @property
    def uses_torch(self) -> bool:
        return any(map(_OF_TORCH.fullmatch, self.others))


def follow(files: Sequence[str], folders: Sequence[str]) -> Reach:
    """`folders` are the project's own."""
    texts: dict[str, bytes] = {}
    others, is_complete, pending = set(), True, list(files)
    while pending:
        file = pending.pop()
        if os.path.realpath(file) in texts:
            continue
        text = texts[os.path.realpath(file)] = Path(file).read_bytes()
        for name, macro in set(INCLUDE.findall(text)):
            is_complete &= not macro
            places = [os.path.join(folder, os.fsdecode(name)) for folder in (os.path.dirname(file), *folders)]
            found = list(filter(os.path.isfile, places))
            pending += found
            if not found or _OF_TORCH.fullmatch(os.fsdecode(name)):
                others.add(os.fsdecode(name))
    return Reach(texts, others, is_complete)
