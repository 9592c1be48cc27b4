"""Who is timed. A contender maps an op's name to a function with the keyword arguments of fusedops' own."""

from __future__ import annotations

import math
import runpy
from pathlib import Path
from typing import Any, Callable, Optional

import torch
from torch.nn import functional

import fusedops
from fusedops._compat import torch_compile
from fusedops.bench.cases import AnyCase
from fusedops.bench.lists import ListCase, torch_op
from fusedops.dropin.apex_modules import amp_c
from fusedops.ops import bias_act, filtered_lrelu, upfirdn2d
from fusedops.ops.arguments import parse_factors, parse_padding

Op = Callable[..., Any]
Contender = Callable[[AnyCase], Optional[Op]]


def ours(case: AnyCase) -> Op:
    op: Op = next(getattr(home, case.op) for home in (fusedops, fusedops.optim, amp_c) if hasattr(home, case.op))
    return op


def eager(case: AnyCase) -> Op | None:
    """torch's own op if it has one; else the reference twin in the input's dtype, its arguments parsed beforehand."""
    if isinstance(case, ListCase):
        return torch_op(case)
    if case.op == "group_norm":
        return lambda x, num_groups, weight, bias, **_: functional.silu(
            functional.group_norm(x, num_groups, weight, bias)
        )
    if case.op.endswith("_norm"):
        return getattr(functional, case.op, None)
    options = case.options
    if case.op == "bias_act":
        formula = bias_act.make_formula(options["act"], None, None, options["clamp"])
        return lambda x, b, **_: bias_act.reference(x, b, 1, formula)
    if case.op == "filtered_lrelu":
        defaults = {"up": 1, "down": 1, "padding": 0, "gain": math.sqrt(2), "slope": 0.2, "clamp": None}
        scalars: dict[str, Any] = {name: options.get(name, value) for name, value in defaults.items()}
        settings = filtered_lrelu.make_settings(**scalars, flip_filter=False)
        return lambda x, b, fu=None, fd=None, **_: filtered_lrelu.reference(x, fu, fd, b, settings)
    up, down = parse_factors(options.get("up", 1), "up"), parse_factors(options.get("down", 1), "down")
    resampling = upfirdn2d.Resampling(*up, *down, *parse_padding(options["padding"]), False, 1.0)
    return lambda x, f, **_: upfirdn2d.reference(x, f, resampling)


def compiled(case: AnyCase) -> Op | None:
    # A compiled backward pass frees what it saved, and so cannot be repeated alone.
    if torch_compile is None or isinstance(case, ListCase) or case.mode == "gradient" or not eager(case):
        return None
    torch._dynamo.reset()  # The cases share their code, and would otherwise run into the limit on recompilations.
    op: Op = torch_compile(eager(case), dynamic=False)
    return op


def load_peer(path: Path, ops: set[str]) -> Contender:
    """Run the user's file and take the functions in it that are named after ops."""
    names: dict[str, Any] = runpy.run_path(str(path))
    functions = {name: names[name] for name in ops if callable(names.get(name))}
    if not functions:
        raise ValueError(f"{path} defines none of {', '.join(sorted(ops))}. Define a function named after an op.")
    return lambda case: functions.get(case.op)
