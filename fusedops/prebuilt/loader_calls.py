"""Finds, in a file's syntax, the calls that ask for an extension to be compiled at run time.

The builder also runs this file in the target's Python, which may have no fusedops, so it imports nothing of ours.
"""

from __future__ import annotations

import ast
from typing import Collection

TORCH_LOADERS = ("load", "load_inline", "_jit_compile")
_NVIDIA_LOADERS = ("get_plugin", "get_plugin_v3")


def calls_in(tree: ast.AST, also: Collection[str] = ()) -> list[ast.Call]:
    """`also` has the names of other functions whose calls count."""
    nodes, everywhere = list(ast.walk(tree)), {*_NVIDIA_LOADERS, *also}
    functions, modules = set(everywhere), {"cpp_extension"}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and (node.module or "").endswith("cpp_extension"):
            for alias in node.names:
                if alias.name == "*":
                    functions.update(TORCH_LOADERS)
                elif alias.name in TORCH_LOADERS:
                    functions.add(alias.asname or alias.name)
        elif isinstance(node, ast.alias) and node.name.endswith("cpp_extension") and node.asname:
            modules.add(node.asname)
        elif isinstance(node, ast.Assign) and getattr(node.value, "attr", None) == "cpp_extension":
            modules.update(getattr(target, "id", "") for target in node.targets)

    def is_loader(function: ast.expr) -> bool:
        if not isinstance(function, ast.Attribute):
            return getattr(function, "id", None) in functions
        owner = getattr(function.value, "attr", None) or getattr(function.value, "id", None)
        return function.attr in everywhere or (function.attr in TORCH_LOADERS and owner in modules)

    return [node for node in nodes if isinstance(node, ast.Call) and is_loader(node.func)]
