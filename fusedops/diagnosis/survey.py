"""What a checkout needs in order to run here, found by reading its Python and never running it."""

from __future__ import annotations

import ast
import re
from pathlib import Path
from typing import Any

from fusedops.diagnosis import extensions, files, names, packages
from fusedops.dropin import repairs
from fusedops.dropin.repairs import callers
from fusedops.networks import families


def survey(root: Path) -> dict[str, list[dict[str, Any]]]:
    """The report that `fusedops scan --json` prints. docs/drop-in.md describes its fields."""
    report: dict[str, list[dict[str, Any]]] = {
        key: [] for key in ("extensions", "missing_imports", "networks", "removed_names", "repairs", "skipped")
    }
    enabled = {repair.name for repair in repairs.enabled()}
    needed: dict[str, dict[str, Any]] = {}
    wanted: dict[str, dict[str, Any]] = {}
    own_names: set[str] = set()
    read_files: set[Path] = set()
    signed_files: list[Path] = []

    def skip(path: Path, reason: str) -> None:
        report["skipped"].append({"file": path.relative_to(root).as_posix(), "reason": reason})

    for file, text, tree in files.sources(root, skip):
        relative, nodes = file.relative_to(root).as_posix(), list(ast.walk(tree))
        try:
            guarded = callers.guarded_lines(tree, fallbacks=True)
        except RecursionError:
            guarded = frozenset()
        own_names.update(Path(relative).with_suffix("").parts)

        for request in extensions.requests_in(tree, file, root):
            status, notes = extensions.verdict(request)
            place = {"file": relative, "line": request.line}
            report["extensions"].append({"name": request.name, "status": status.lower(), **place, "notes": notes})
        if any(sign in text for signs in families.SIGNS.values() for sign in signs):
            signed_files.append(file)
        read_files.add(file.absolute())
        for module, line in packages.imported(nodes):
            # The first import that is not inside a `try` is the one to show.
            if wanted.get(module, {"guarded": True})["guarded"] and not packages.is_local(module, file, root):
                wanted[module] = {"file": relative, "line": line, "guarded": line in guarded}
        for line, name, row in names.removed_names(nodes):
            repair, place = row.repair if row and row.now else None, {"file": relative, "line": line}
            details = {"repair": repair, "advice": row.advice if row else "", "guarded": line in guarded}
            report["removed_names"].append({"name": name, "repaired": repair in enabled, **place, **details})
            if repair:
                needed.setdefault(repair, place)
        for candidate in repairs.REPAIRS:
            match = re.search(candidate.sign, text) if candidate.sign else None
            if match:
                needed.setdefault(candidate.name, {"file": relative, "line": text.count("\n", 0, match.start()) + 1})

    if signed_files:
        from fusedops.diagnosis import networks  # It imports torch.

        found = networks.methods_in(signed_files, read_files, root)
        report["networks"] = sorted(found, key=lambda entry: (entry["file"], entry["line"]))
    # A script may put any folder of its checkout on the path, so a name that occurs there is taken to be its own.
    for module in sorted(wanted.keys() - own_names):
        if not packages.is_available(module):
            report["missing_imports"].append({"module": module, **packages.how_to_install(module), **wanted[module]})
    report["repairs"] = [{"name": name, "enabled": name in enabled, **place} for name, place in sorted(needed.items())]
    return report
