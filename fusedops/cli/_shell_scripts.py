"""What `fusedops run` needs to know of a shell script: its interpreter, and whether it would lose the drop-in."""

from __future__ import annotations

import codecs
import contextlib
import os
import re
import shutil
import sys
from pathlib import Path

from fusedops.dropin import STARTUP_FOLDER

_SHELLS = ("sh", "bash", "dash", "ksh", "zsh")
_SUFFIXES = (".sh", ".bash", ".zsh", ".bat", ".cmd")
_MOST_BYTES = 1 << 20
_REPLACES_PATH = re.compile(
    r"^[^#\n]*(?:\bPYTHONPATH=(?![^\s;]*[$%]\{?PYTHONPATH)|\bunset\b.*\bPYTHONPATH\b)", re.MULTILINE
)
# The programs of startup/bin are reached only by their bare names, and only while that folder is first on PATH.
_BYPASSES_PATH = re.compile(r"^[^#\n]*(?:\bactivate\b|\bPATH=|\S/python|\bpython3\.\d|\bconda run\b)", re.MULTILINE)
_BARE_LAUNCHER = re.compile(r"^[^#\n]*\b(?:python3?|torchrun)\s", re.MULTILINE)


def _text(file: str) -> str:
    try:
        with open(file, encoding="utf-8-sig", errors="replace") as stream:
            return stream.read(_MOST_BYTES)
    except OSError:
        return ""


def interpreter(file: str) -> list[str] | None:
    """The shell for this file, by its first line or else by its name. None if it is not a shell script."""
    first = _text(file).partition("\n")[0] if os.path.isfile(file) else ""
    words = first[2:].split() if first.startswith("#!") else []
    for index, word in enumerate(words):
        if os.path.basename(word) in _SHELLS:
            return [shutil.which(word) or shutil.which(os.path.basename(word)) or word, *words[index + 1 :]]
    if not words and file.lower().endswith((".sh", ".bash")):
        return [shutil.which("bash") or shutil.which("sh") or "sh"]
    return None


def as_arguments(file: str) -> list[str]:
    """A shell takes a carriage return or a byte-order mark for part of a command, so such a script goes as text."""
    with contextlib.suppress(OSError), open(file, "rb") as stream:
        first = stream.readline(_MOST_BYTES)
        if b"\r" in first or first.startswith(codecs.BOM_UTF8):
            return ["-c", _text(file), file]
    return [file]


def _commands(command: list[str]) -> str:
    """The shell code that this command runs, with that of the scripts that it names."""
    is_shell = Path(command[0]).stem in _SHELLS
    if not (is_shell or command[0].lower().endswith(_SUFFIXES) or interpreter(command[0])):
        return ""
    texts, seen = [" ".join(command[1:]) + " "] if is_shell else [], set()
    waiting = [word for word in command[1:3] if not word.endswith(".py")] if is_shell else [command[0]]
    for file in waiting:
        if os.path.isfile(file) and os.path.realpath(file) not in seen:
            seen.add(os.path.realpath(file))
            texts.append(_text(file))
            for name in re.findall(r"[\w./-]+\.(?:sh|bash)\b", texts[-1]):
                waiting += [name, os.path.join(os.path.dirname(file), name.lstrip("/"))]
    return "\n".join(texts)


def keep_active(command: list[str]) -> str | None:
    """If the script replaces PYTHONPATH, have its Pythons put the drop-in back. Return a warning if some may not."""
    code = _commands(command)
    if not _REPLACES_PATH.search(code):
        return None
    launchers = os.path.join(STARTUP_FOLDER, "bin")
    if sys.platform != "win32" and os.access(os.path.join(launchers, "python"), os.X_OK):
        os.environ["PATH"] = launchers + os.pathsep + os.environ.get("PATH", os.defpath)
        if _BARE_LAUNCHER.search(code) and not _BYPASSES_PATH.search(code):
            return None
    return (
        "this script replaces PYTHONPATH, which carries the drop-in, so its programs may run without fusedops. "
        "Run `fusedops enable` once in the environment that the script uses, or keep $PYTHONPATH in its new value."
    )
