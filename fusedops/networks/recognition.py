"""Which known form a live function or module has, if any.

A function is known if its code is what its module's source compiles to, that source has a known digest, and the
functions that it calls are known too. So a method that was replaced at run time is as unknown as one that was edited.
"""

from __future__ import annotations

import ast
import functools
import linecache
import sys
import warnings
import weakref
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, Callable, Iterator

from torch import nn

from fusedops.networks import digests, log

# The globals that each form calls, and that its fused form stands in for.
_CALLS = {
    "training.augmentation": ("upfirdn2d.upsample2d", "upfirdn2d.downsample2d"),
    "discriminator.nvidia_layer": ("conv2d_resample.conv2d_resample", "bias_act.bias_act"),
    "nvidia.dense": ("bias_act.bias_act",),
    "nvidia.resampling": ("_conv2d_wrapper", "upfirdn2d.upfirdn2d"),
    "nvidia.resizing": ("upfirdn2d",),
    "stylegan2.mapping": ("normalize_2nd_moment",),
    "stylegan2.convolution": ("conv2d_resample.conv2d_resample",),
    "stylegan2.layer": ("modulated_conv2d", "bias_act.bias_act"),
    "stylegan2.to_rgb": ("modulated_conv2d", "bias_act.bias_act"),
    "stylegan2.block": ("upfirdn2d.upsample2d",),
    "stylegan3.layer": ("modulated_conv2d", "filtered_lrelu.filtered_lrelu"),
    "rosinality.dense": ("fused_leaky_relu",),
    "rosinality.activation": ("fused_leaky_relu",),
    "rosinality.blur": ("upfirdn2d",),
    "rosinality.upsampling": ("upfirdn2d",),
}

# Each is asked about the folder of an op's wrapper, and answers whether the kernels' sources there have been changed.
kernel_checks: set[Callable[[Path], bool]] = set()
# For each of our wrappers, the function that it wraps.
originals: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
# By their ids, the modules and parameters of the networks that are accelerated even without the drop-in.
included: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_identified: weakref.WeakKeyDictionary[Any, tuple[str | None, dict[str, Any]]] = weakref.WeakKeyDictionary()


def include(network: nn.Module) -> None:
    included.update({id(part): part for part in (*network.modules(), *network.parameters())})


def _codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from (constant, *_codes(constant))


def _first_line(node: ast.FunctionDef) -> int:
    return node.decorator_list[0].lineno if node.decorator_list else node.lineno


@functools.lru_cache(maxsize=16)
def _forms_in(source: str) -> dict[CodeType, str | None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python has given them already.
        tree = ast.parse(source)
        forms = {
            (node.name, _first_line(node)): digests.KNOWN.get((name, digests.digest(node)))
            for name, node in digests.definitions(tree)
        }
        codes = _codes(compile(tree, "<network>", "exec", dont_inherit=True)) if any(forms.values()) else ()
    return {code: forms.get((code.co_name, code.co_firstlineno)) for code in codes}


def _source_of(function: FunctionType) -> str:
    names, file = function.__globals__, function.__code__.co_filename
    # A network from one of NVIDIA's pickles has no file. Their `persistence` module keeps its source.
    pickled = getattr(names.get("persistence"), "_module_to_src_dict", {}).get(
        sys.modules.get(names.get("__name__", ""))
    )
    linecache.checkcache(file)
    return pickled or "".join(linecache.getlines(file, names))


def unwrapped(function: Any) -> Any:
    """Without our wrapper, and without NVIDIA's decorator, which only names a range for the profiler."""
    function = originals.get(function, function)
    is_profiled = function.__qualname__ == "profiled_function.<locals>.decorator"
    return function.__closure__[0].cell_contents if is_profiled else function


def _identify(function: Any) -> tuple[str | None, dict[str, Any]]:
    try:
        form = _forms_in(_source_of(function)).get(function.__code__)
    except (SyntaxError, ValueError):  # The file has been edited since it was imported.
        form = None
    folder = Path(function.__code__.co_filename).parent
    if form == "op" and any(differ(folder) for differ in kernel_checks):
        log.note(function, f"is not replaced: the kernels' sources in {folder} have been changed")
        return None, {}
    is_nvidias = (
        function.__qualname__ == "Generator.forward" and "bias_act" in function.__globals__
    )  # It needs no form.
    if form is None and function.__qualname__ in digests.NAMES and not is_nvidias:
        log.note(function, "runs as written: it differs from every version that fusedops knows")
    return form, function.__globals__


def identify(function: Any) -> tuple[str | None, dict[str, Any]]:
    """The form of the function's own code, whatever it calls, and its globals."""
    if type(function) is not FunctionType:
        return None, {}
    found = _identified.get(function)
    if found is None:
        found = _identified[function] = _identify(unwrapped(function))
    return found


def form_of(function: Any) -> str | None:
    form, names = identify(function)
    for path in _CALLS.get(form or "", ()):
        first, _, second = path.partition(".")
        if form_of(getattr(names.get(first), second, None) if second else names.get(first)) is None:
            return None
    return form


_GLOBAL_HOOKS = [
    getattr(nn.modules.module, f"_global_{kind}_hooks", ())
    for kind in ("forward", "forward_pre", "backward", "backward_pre")
]


def is_observed(module: nn.Module) -> bool:
    """Whether calling the module does more than run its class's `forward`."""
    state = vars(module)
    return bool(
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state.get("_backward_pre_hooks")
        or "forward" in state
        or state.get("_compiled_call_impl")
        or type(module).__call__ is not nn.Module.__call__
        or any(_GLOBAL_HOOKS)
    )


def form_of_module(module: Any) -> str | None:
    """The form of a module that may be fused with its neighbours, and so never be called."""
    if not isinstance(module, nn.Module) or is_observed(module):
        return None
    method = type(module).forward
    return "sequence" if method is nn.Sequential.forward else form_of(method)
