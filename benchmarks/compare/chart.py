"""The results as a bar chart, with the range of the repeats."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.compare.lineup import WORKLOADS
from benchmarks.compare.report import full_label, in_table_order, rate
from benchmarks.compare.results import Results, efficiency

COLOURS = {"ours": "#1f6fb2", "local": "#a6a6a6", "remote": "#e0a030"}
LEGEND = {"ours": "server and client", "local": "local loader", "remote": "remote peer"}


def draw(results: Results, path: Path) -> None:
    # The floors are no loaders, and their bars would dwarf the rest.
    panels = {
        details.title: rows
        for workload, details in WORKLOADS.items()
        if workload != "python-step"
        and (rows := [row for row in in_table_order(results.of(workload)) if row.kind != "floor"])
    }
    heights = [len(rows) for rows in panels.values()] or [1]
    figure = Figure(figsize=(9, 1 + 0.24 * sum(heights) + 0.4 * len(heights)), layout="constrained")
    all_axes = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, rows) in zip(all_axes, panels.items(), strict=False):
        for place, row in enumerate(rows):
            middle, spread = row.median(efficiency), [efficiency(turn) for turn in row.turns]
            error = [[middle - min(spread)], [max(spread) - middle]]
            bar = axes.barh(place, middle, xerr=error, capsize=2, color=COLOURS[row.kind])
            axes.bar_label(bar, fmt=rate, padding=4)
        axes.set_yticks(range(len(rows)), [full_label(row).replace("`", "") for row in rows])
        axes.set_ylim(len(rows) - 0.5, -0.5)
        axes.margins(x=0.08)
        axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
    all_axes[-1].set_xlabel("Samples per CPU-second, all processes (median and range)")
    handles = [Patch(color=COLOURS[kind], label=label) for kind, label in LEGEND.items()]
    figure.legend(handles=handles, loc="outside upper right", ncols=3, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # text as text keeps the file small
        figure.savefig(path)
