"""Report the wheel, driver, GPUs, torch and activation, try each op, and say how to cure each fault."""

from __future__ import annotations

import argparse
import json
from typing import Any

from fusedops.cli._output import show
from fusedops.diagnosis import cures, facts, faults, modules
from fusedops.prebuilt import installed


def _examine() -> dict[str, Any]:
    report = facts.gather()
    found = faults.find(report)
    report["ops"] = []
    if "error" not in report["torch"]:
        from fusedops.diagnosis import trials

        report["ops"] = trials.run()
    if not found:  # Otherwise these are only that fault's symptoms.
        found = faults.from_trials(report)
    if "error" not in report["torch"]:
        found += modules.find(report)
    return {**report, "faults": [fault._asdict() for fault in found]}


def _lines(report: dict[str, Any]) -> list[tuple[str, str]]:
    wheel, driver, torch, activation = (report[key] for key in ("wheel", "driver", "torch", "activation"))
    build = wheel["build"]
    kernels = f"CUDA {build['toolkit']}, code for {' '.join(build['machine_code'])}" if build else "no kernels"
    backend = f"ROCm {torch['rocm']}" if torch.get("rocm") else f"CUDA {torch['cuda']}" if torch.get("cuda") else "CPU"
    active = [f"enabled by {file}" for file in activation["enabled_by"]] + ["inherited"] * activation["inherited"]
    built = [folder.name for folder in installed.folders()]
    return [
        ("Python", f"{report['python']['version']} ({report['python']['executable']})"),
        ("Wheel", f"{', '.join(wheel['installed']) or 'a source tree'} {wheel['version']}: {kernels}"),
        ("Driver", f"supports CUDA {driver['cuda']}" if driver else "none"),
        *(("GPU", f"{gpu['name']} ({gpu['capability']})") for gpu in (driver["gpus"] if driver else ())),
        ("torch", torch.get("error") or f"{torch['version']} for {backend}"),
        ("Drop-in", ", ".join(active) or "off; use `fusedops run` or `fusedops enable`"),
        ("Built", f"{', '.join(built) or 'none'}; `fusedops install` builds any other CUDA extension"),
        *(
            ("ok" if row["ok"] else "FAILED", "{op} in {dtype}, {size}, on {device}: {detail}".format(**row))
            for row in report["ops"]
        ),
    ]


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="fusedops doctor", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    options = parser.parse_args(arguments)
    try:
        report = _examine()
        lines = _lines(report)
    except Exception as error:  # A broken install is this command's usual input.
        problem = f"The examination itself failed ({facts.describe(error)})."
        report, lines = (
            {"faults": [{"problem": problem, "cure": cures.reinstall()}]},
            [],
        )
    text = [f"{label:9}{value}" for label, value in lines]
    for fault in report["faults"]:
        text += ["", fault["problem"], *(f"    {command}" for command in fault["cure"].splitlines())]
    text += [
        "",
        "Run commands that build or install fusedops in its clone." if report["faults"] else "No faults found.",
    ]
    show(json.dumps(report, indent=1).splitlines() if options.json else text)
    return int(bool(report["faults"]))
