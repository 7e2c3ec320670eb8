"""What every `--plot FILE` shares."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from kvpeer.console import BadInput, Failure, cause, how_to_install

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg", ".pdf")


def check_plot(path: Path) -> None:
    """Refuse now what would otherwise fail after a long run."""
    if path.suffix.lower() not in _SUFFIXES:
        raise BadInput(f"--plot {path}: the name must end in one of {', '.join(_SUFFIXES)}")
    if path.is_dir() or not path.parent.is_dir():
        raise BadInput(f"--plot {path}: not a file in a folder that exists")
    if find_spec("matplotlib") is None:
        raise Failure(f"--plot needs matplotlib: {how_to_install('plot')}")


def save_figure(figure: "Figure", path: Path) -> None:
    try:
        figure.savefig(path, dpi=150)
    except OSError as error:
        raise Failure(f"--plot {path}: {cause(error)}") from None
