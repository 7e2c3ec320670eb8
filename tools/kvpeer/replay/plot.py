"""A picture of a replay: the hit ratio so far, request by request."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from kvpeer.plots import save_figure


def save_plot(
    path: Path, title: str, lengths: Sequence[int], hits: Mapping[str, Sequence[int]]
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.add_subplot()
    blocks_so_far = np.maximum(np.cumsum(lengths), 1)
    for label, counts in hits.items():
        percent = 100 * np.cumsum(counts) / blocks_so_far
        axes.plot(range(1, len(counts) + 1), percent, label=f"{label}: {percent[-1]:.1f}%")
    axes.set(title=title, xlabel="Requests", ylabel="Blocks not recomputed so far (%)")
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    save_figure(figure, path)
