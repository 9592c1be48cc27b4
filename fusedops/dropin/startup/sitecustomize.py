"""Activates fusedops in a process whose PYTHONPATH names this folder, then runs the sitecustomize that it hides."""

import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    entry = os.environ.get("FUSEDOPS_ENTRY")  # Under `run --build`.
    if entry:
        with open(entry, "rb") as file:
            exec(compile(file.read(), entry, "exec"), {})
    try:
        from fusedops.dropin import activate
    except ImportError:  # A child may be another Python, which has no fusedops.
        pass
    else:
        activate()

    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


_start()
