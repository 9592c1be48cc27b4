"""What `run` does for a command that installs or builds."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
import sys

# What a build says when it lacks torch, a toolkit or a compiler that fits it.
_LACKS = re.compile(
    rb"No module named 'torch'|CUDA_HOME|nvcc['\"]?(: (command )?not found| was not found)|No such file.*nvcc"
    rb"|detected CUDA version .* mismatches|(cuda|cublas|cusparse|cusolver|thrust)[\w/]*\.h: No such file"
    rb"|unsupported GNU version|Ninja is required|(Py)?[tT]orch (not found|must be installed|is required)"
)


def installer_arguments(command: list[str]) -> list[str] | None:
    """What follows `pip install` or `uv pip install`. For a setup.py it is an empty list, and for any other None."""
    names = [os.path.basename(word).rstrip("0123456789.") for word in command[:4]]
    if "pip" in names and "install" in command:
        return command[command.index("install") + 1 :]
    return [] if "setup.py" in names else None


def run_and_advise(command: list[str], arguments: list[str]) -> int:
    """Passes its errors on as they come, and names the cure if it fails for want of what `install` brings."""
    lacks = False
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        assert process.stderr is not None
        try:
            for line in process.stderr:
                lacks = lacks or bool(_LACKS.search(line))
                sys.stderr.buffer.write(line)
                sys.stderr.flush()
        except KeyboardInterrupt:
            return 130
    if process.returncode and lacks:
        words = ["install", *arguments] if arguments else ["run", "--build", *command[1:]]
        cure = " ".join(["fusedops", *map(shlex.quote, words)])
        print(f"fusedops: that build lacked torch or a CUDA toolkit. This brings both into it: {cure}", file=sys.stderr)
        if os.path.isdir(os.path.join("apex", "multi_tensor_apply")):
            print("fusedops: under `fusedops run`, `import apex` already works with nothing built.", file=sys.stderr)
    return process.returncode
