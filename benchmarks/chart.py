"""Draw the ratios of a run: python benchmarks/chart.py results.json docs/benchmarks.svg"""

from __future__ import annotations

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

LABELS = {
    "eager/eager": "eager, over the best eager peer",
    "jit/best+rw": "jit, over the best peer, rewrites included",
}


def main(results: str, picture: str) -> None:
    """One bar for each workload and ratio, from 1 on a logarithmic axis."""
    ratios = json.loads(Path(results).read_text(encoding="utf-8"))["ratios"]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "npgrad"})
    figure, panel = plt.subplots(figsize=(7, 0.35 * len(ratios) + 1.2), layout="constrained")
    for shift, (heading, label) in zip((-0.2, 0.2), LABELS.items(), strict=True):
        widths = [row[heading] - 1 for row in ratios.values()]
        panel.barh([i + shift for i in range(len(ratios))], widths, 0.38, left=1, label=label)
    panel.set_xscale("log")
    panel.set_xticks([1 / 256, 1 / 64, 1 / 16, 1 / 4, 1], ["1/256", "1/64", "1/16", "1/4", "1"])
    panel.minorticks_off()
    panel.set_yticks(range(len(ratios)), list(ratios))
    panel.invert_yaxis()
    panel.axvline(1, color="black", linewidth=0.8)
    panel.set_xlabel("npgrad's time over the peer's (left of 1: npgrad is faster)")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(picture, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
