"""`kvpeer bench`: how fast this machine, or a link to a peer, moves blocks."""

import json
import os
from dataclasses import asdict
from enum import StrEnum
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvpeer.commands.demo import DEFAULT_MODEL
from kvpeer.console import BadInput, note, show_table
from kvpeer.flags import GivenSettings, Json, size_of, with_settings
from kvpeer.plots import check_plot

if TYPE_CHECKING:
    from kvpeer.lab.bench.results import Row

SMALLEST_BYTES = 2 << 20


class Section(StrEnum):
    SWEEP = "sweep"
    LATENCY = "latency"
    SHARING = "sharing"
    SCALE = "scale"
    HOST = "host"
    VLLM = "vllm"
    MODEL = "model"


_MODULES = {Section.VLLM: "engine", Section.MODEL: "first_token"}
_NEEDS = {Section.VLLM: "vllm", Section.MODEL: "transformers"}


@with_settings
def bench(
    settings: GivenSettings,
    only: Annotated[
        list[Section] | None, typer.Option(help="Run this section alone. May be repeated.")
    ] = None,
    peer: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Measure the link to this kvpeer node instead."),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, max=1000, help="Turns for each contestant.")] = 7,
    largest: Annotated[str, typer.Option(metavar="SIZE", help="The largest load.")] = "1GiB",
    model: Annotated[
        str, typer.Option(metavar="NAME", help="The model for time to first token.")
    ] = DEFAULT_MODEL,
    as_json: Json = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the speeds (.png, .svg or .pdf).")
    ] = None,
) -> None:
    """Compare kvpeer with memcpy, bare NIXL, vLLM's stock tier and recomputing, in one run."""
    if (most_bytes := size_of("--largest", largest)) < SMALLEST_BYTES:
        raise BadInput("--largest must be at least 2MiB")
    if peer and only:
        raise BadInput("give --peer or --only, not both")
    if settings and not peer:
        raise BadInput("settings apply to --peer alone: the other sections use the defaults")
    if plot:
        check_plot(plot)
    modules = ["link"] if peer else _local_modules(only)

    from kvpeer.lab.bench.results import Options

    options = Options(repeats, most_bytes, model, peer, settings)
    rows: list[Row] = []
    for module in modules:
        for row in import_module(f"kvpeer.lab.bench.{module}").run(options):
            if not rows or row.case != rows[-1].case:
                note(f"measured {row.section}: {row.case}")
            rows.append(row)
    if as_json:
        print(json.dumps({"cores": os.cpu_count(), "rows": list(map(asdict, rows))}))
    else:
        headings = ("Section", "Case", "Contestant", "Median", "Quartiles", "GB/s", "Speed")
        show_table(headings, map(_cells, rows))
    if plot:
        from kvpeer.lab.bench.plot import save_plot

        save_plot(plot, rows)


def _local_modules(only: list[Section] | None) -> list[str]:
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    modules = []
    for section in dict.fromkeys(only or Section):
        if section not in _NEEDS or find_spec(_NEEDS[section]):
            modules.append(_MODULES.get(section, section.value))
        elif only:
            raise BadInput(f"the {section} section needs {_NEEDS[section]}, which is not installed")
        else:
            note(f"leaving out the {section} section: {_NEEDS[section]} is not installed")
    return modules


def _cells(row: "Row") -> tuple[str, ...]:
    return (
        row.section,
        row.case,
        row.contestant,
        f"{row.median:.4g} {row.unit}",
        f"{row.low:.4g} to {row.high:.4g}" if row.low != row.high else "",
        f"{row.gigabytes_per_s:.2f}" if row.gigabytes_per_s else "",
        f"{row.ratio:.2f} x {row.baseline}" if row.ratio and row.baseline != row.contestant else "",
    )
