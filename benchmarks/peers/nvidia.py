"""A peer for `fusedops bench`: the ops of a stylegan3 checkout that FUSEDOPS_CHECKOUT names."""

import importlib
import os
import sys

from fusedops.dropin import repairs

repairs.start()  # Its loader needs them. The drop-in stays off, so the kernels are its own.
sys.path[:0] = os.environ["FUSEDOPS_CHECKOUT"].split(os.pathsep)

# Its functions have the same names and keywords as ours.
bias_act = importlib.import_module("torch_utils.ops.bias_act").bias_act
upfirdn2d = importlib.import_module("torch_utils.ops.upfirdn2d").upfirdn2d
filtered_lrelu = importlib.import_module("torch_utils.ops.filtered_lrelu").filtered_lrelu
