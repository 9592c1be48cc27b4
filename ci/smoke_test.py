"""Run by ci/build_wheel.py in a clean environment, with an empty PATH: is the installed wheel usable?"""

import importlib
import sys
from pathlib import Path

import fusedops
from fusedops import _build_info

assert Path(sys.prefix).resolve() in Path(fusedops.__file__).resolve().parents, f"imported {fusedops.__file__}"
if _build_info.read() is not None:
    importlib.import_module("fusedops._C")
assert "torch" not in sys.modules, "importing fusedops imported torch"

torch = importlib.import_module("torch")
device = "cuda" if torch.cuda.is_available() and _build_info.read() else "cpu"
x, b = torch.tensor([-3.0, 1.0], device=device).view(1, 2, 1, 1), torch.ones(2, device=device)
y = fusedops.upsample2d(fusedops.bias_act(x, b, act="lrelu", alpha=0.5, gain=2), fusedops.setup_filter([1, 1], device))
assert y.flatten().tolist() == [-2] * 4 + [4] * 4, y
print(f"    fusedops {fusedops.__version__} works with torch {torch.__version__} on {device}")
