"""A picture of a run: a panel of bars for each section that measured throughput."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kvpeer.console import Failure
from kvpeer.lab.bench.results import Row
from kvpeer.plots import save_figure

TITLES = {"sweep": "Through Tier", "vllm": "Through vLLM's interface", "link": "From the peer"}


def save_plot(path: Path, rows: Sequence[Row]) -> None:
    from matplotlib.figure import Figure

    panels = {
        title: measured
        for section, title in TITLES.items()
        if (measured := [row for row in rows if row.section == section and row.gigabytes_per_s])
    }
    if not panels:
        raise Failure(f"--plot draws the sections {', '.join(TITLES)}, and none of them was run")
    figure = Figure(figsize=(12, 4.5 * len(panels)), layout="constrained")
    for position, (title, measured) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(len(panels), 1, position)
        cases = list(dict.fromkeys(row.case for row in measured))
        contestants = list(dict.fromkeys(row.contestant for row in measured))
        width = 0.8 / len(contestants)
        for turn, contestant in enumerate(contestants):
            own = [row for row in measured if row.contestant == contestant]
            places = [cases.index(row.case) + (turn + 0.5) * width - 0.4 for row in own]
            speeds = np.array([row.gigabytes_per_s for row in own], dtype=float)
            spread = [[1 - row.median / row.high, row.median / row.low - 1] for row in own]
            axes.bar(places, speeds, width, yerr=np.abs(spread).T * speeds, label=contestant)
        axes.set_xticks(range(len(cases)), cases, rotation=35, ha="right", fontsize=8)
        axes.set(title=title, ylabel="GB/s (median and quartiles)")
        axes.grid(axis="y", alpha=0.3)
        axes.legend(fontsize=8)
    save_figure(figure, path)
