"""Draws speedups.svg in the given folder, from its benchmarks. ci/figures.py runs this where matplotlib is."""

import json
import sys
from pathlib import Path

from matplotlib import pyplot

# A case, and what to call it.
_BARS = {
    "StyleGAN3-T forward, sum": "filtered_lrelu, StyleGAN3-T",
    "StyleGAN3-R forward, sum": "filtered_lrelu, StyleGAN3-R",
    "upfirdn2d blur fp16 16x128x257x257": "upfirdn2d blur, fp16",
    "upfirdn2d blur fp32 16x128x257x257": "upfirdn2d blur, fp32",
    "bias_act fp16 16x128x256x256": "bias_act, fp16",
    "bias_act fp32 16x128x256x256": "bias_act, fp32",
    "layer_norm bf16 16384x4096": "layer_norm, bf16",
    "multi_tensor_adam fp32 GPT-2 medium": "Adam, GPT-2 medium",
}


def main(docs: Path) -> None:
    reports = [json.loads(path.read_text(encoding="utf-8")) for path in sorted((docs / "benchmarks").glob("*.json"))]
    times = {row["case"]: row["microseconds"] for report in reports for row in report["cases"]}
    speedups = [times[case].get("nvidia", times[case].get("apex")) / times[case]["fusedops"] for case in _BARS]
    pyplot.rcParams.update({"svg.hashsalt": "fusedops", "svg.fonttype": "none", "font.size": 9})
    figure, axes = pyplot.subplots(figsize=(6.4, 2.3), layout="constrained")
    axes.bar_label(axes.barh(list(_BARS.values()), speedups, color="#2a6fb0"), fmt="%.1f", padding=3)
    axes.axvline(1, color="#222222", linewidth=0.8)
    axes.set_xlabel(f"Times as fast as NVIDIA's own kernel ({reports[0]['device']})")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(docs / "speedups.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(Path(sys.argv[1]))
