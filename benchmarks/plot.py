"""Draws the tables of docs/reference/performance.md as the picture beside it, so that the figures have one home."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).resolve().parents[1] / "docs/reference"

ROW = re.compile(r"^\| (?P<work>[^|]+) \|.*\| \*\*(?P<ratio>[\d.]+)\*\* \|$", re.MULTILINE)
"""A row of a table whose last cell is a speed-up in bold."""


def main() -> None:
    rows = list(ROW.finditer((DOCS / "performance.md").read_text(encoding="utf-8")))
    works = [row["work"] for row in rows]
    ratios = [float(row["ratio"]) for row in rows]
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "nibble", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8, 0.3 * len(rows) + 1), layout="constrained")
    colours = ["#3b7dbf" if ratio >= 1 else "#d9822b" for ratio in ratios]
    bars = axes.barh(works, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [row["ratio"] for row in rows], padding=3)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xticks(ticks := [0.5, 1, 2, 4, 8, 16], map(str, ticks))
    axes.set_xlim(0.5, 20)
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.set_xlabel("speed-up over the peer")
    figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
