"""Which known form a live function has, if any.

A function is known if its code is what its module's source compiles to, and that source has a known digest. So a method
that was replaced at run time is as unknown as one that was edited. callees.py asks the same of all that it calls.
"""

from __future__ import annotations

import ast
import functools
import linecache
import operator
import sys
import warnings
import weakref
from itertools import chain, repeat
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, Callable, Iterator, NamedTuple, Sequence

from torch import nn

from fusedops.networks import digests, log


class _Identity(NamedTuple):
    code: CodeType
    defaults: tuple[Any, ...] | None
    form: str | None


# Each is asked about the folder of an op's wrapper, and answers whether the kernels' sources there have been changed.
kernel_checks: set[Callable[[Path], bool]] = set()
# For each of our wrappers, the function that it wraps.
originals: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
# By their ids, the modules and parameters of the networks that are accelerated even without the drop-in.
included: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_identified: weakref.WeakKeyDictionary[Any, _Identity] = weakref.WeakKeyDictionary()


def include(network: nn.Module) -> None:
    included.update({id(part): part for part in (*network.modules(), *network.parameters())})


def _codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from (constant, *_codes(constant))


def _first_line(node: ast.FunctionDef) -> int:
    return node.decorator_list[0].lineno if node.decorator_list else node.lineno


@functools.lru_cache(maxsize=32)
def _definitions_in(source: str) -> dict[CodeType, tuple[str, ast.FunctionDef] | None]:
    """For each function's code, its name and syntax if the table has that name."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python has given them already.
        try:
            tree = ast.parse(source)
            module = compile(tree, "<network>", "exec", dont_inherit=True)
        except (SyntaxError, ValueError):  # The file has been edited since it was imported.
            return {}
    listed = {(node.name, _first_line(node)): (name, node) for name, node in digests.definitions(tree)}
    return {code: listed.get((code.co_name, code.co_firstlineno)) for code in _codes(module)}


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
    if type(function) is not FunctionType:
        return function
    function = originals.get(function, function)
    is_profiled = function.__qualname__ == "profiled_function.<locals>.decorator"
    return function.__closure__[0].cell_contents if is_profiled else function


def is_as_defined(function: FunctionType) -> bool:
    return function.__code__ in _definitions_in(_source_of(function))


def _has_its_defaults(function: FunctionType, node: ast.FunctionDef) -> bool:
    """For a definition with a known digest, whose defaults are plain numbers such as `np.sqrt(2)`."""
    written = [compile(ast.Expression(default), "<network>", "eval") for default in node.args.defaults]
    return repr([eval(code, function.__globals__) for code in written]) == repr(list(function.__defaults__ or ()))


def _identify(function: FunctionType) -> str | None:
    definition, form = _definitions_in(_source_of(function)).get(function.__code__), None
    if definition is not None:
        name, node = definition
        form = digests.KNOWN.get((name, digests.digest(node)))
        form = form if form and _has_its_defaults(function, node) else None
    folder = Path(function.__code__.co_filename).parent
    if form == "op" and any(differ(folder) for differ in kernel_checks):
        log.note(function, f"is not replaced: the kernels' sources in {folder} have been changed")
        return None
    # NVIDIA's only calls the mapping and the synthesis, so it needs no form.
    is_nvidias = function.__qualname__ == "Generator.forward" and "bias_act" in function.__globals__
    if form is None and function.__qualname__ in digests.NAMES and not is_nvidias:
        log.note(function, "runs as written: it differs from every version that fusedops knows")
    return form


def form_of(function: Any) -> str | None:
    """The form of the function's own code, whatever it calls."""
    function = unwrapped(function)
    if type(function) is not FunctionType or function.__qualname__ not in digests.NAMES:
        return None
    found = _identified.get(function)
    if found is None or found.code is not function.__code__ or found.defaults is not function.__defaults__:
        found = _identified[function] = _Identity(function.__code__, function.__defaults__, _identify(function))
    return found.form


_HOOKS = ["_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"]
_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}", ()) for name in _HOOKS]
_hooks = operator.itemgetter(*(name for name in _HOOKS if hasattr(nn.Module(), name)))  # The last came with torch 2.0.


def are_observed(modules: Sequence[nn.Module]) -> bool:
    """Whether calling any of the modules does more than run its class's `forward`."""
    states = list(map(vars, modules))
    return bool(modules) and (
        any(_GLOBAL_HOOKS)
        or any(chain.from_iterable(map(_hooks, states)))
        or any(map(operator.contains, states, repeat("forward")))
        or any(map(dict.get, states, repeat("_compiled_call_impl")))
        or any(kind.__call__ is not nn.Module.__call__ for kind in set(map(type, modules)))
    )
