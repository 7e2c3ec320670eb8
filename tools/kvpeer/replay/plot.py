"""A picture of a replay: the hit ratio so far, request by request."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from kvpeer.console import BadInput, Failure, cause

_SUFFIXES = (".png", ".svg", ".pdf")


def check_plot(path: Path) -> None:
    """Refuse now what would otherwise fail after a long replay."""
    if path.suffix.lower() not in _SUFFIXES:
        raise BadInput(f"--plot {path}: the name must end in one of {', '.join(_SUFFIXES)}")
    if path.is_dir() or not path.parent.is_dir():
        raise BadInput(f"--plot {path}: not a file in a folder that exists")
    if find_spec("matplotlib") is None:
        raise Failure("--plot needs matplotlib: pip install 'kvpeer[plot]'")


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
    try:
        figure.savefig(path, dpi=150)
    except OSError as error:
        raise Failure(f"--plot {path}: {cause(error)}") from None
