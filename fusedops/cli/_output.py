"""Printing a report."""

from __future__ import annotations

import errno
import os
import sys
from typing import Iterable


def show(lines: Iterable[str]) -> None:
    """Escape what the terminal cannot show, as a file's name may hold, and stop quietly if the reader has gone."""
    encoding = sys.stdout.encoding or "ascii"
    try:
        for line in lines:
            printable = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in line)
            print(printable.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EINVAL):  # Windows gives the second for a closed pipe.
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
