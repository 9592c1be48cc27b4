"""Finds, by reading a checkout's Python, the methods of known networks, and says which of them run in fused form."""

from __future__ import annotations

import ast
from typing import Any, Iterator

from fusedops._settings import why_not_accelerated
from fusedops.networks import digests


def methods_in(tree: ast.AST) -> Iterator[dict[str, Any]]:
    """Nothing for a file in which no layer is known: there, a name such as Generator is only a coincidence."""
    found = [(name, node, digests.KNOWN.get((name, digests.digest(node)))) for name, node in digests.definitions(tree)]
    forms = [form for name, _, form in found if "." in name and form and form != "rosinality.activation"]
    for name, node, form in found if forms else ():
        if name == "Generator.forward" and not any(other.startswith("rosinality") for other in forms):
            continue  # NVIDIA's only calls the mapping and the synthesis, so it may be anything.
        if form is None:
            reason = "it differs from every version that fusedops knows"
        else:
            reason = why_not_accelerated(digests.is_for_training(form)) or ""
        yield {"name": name, "line": node.lineno, "accelerated": not reason, "reason": reason}
