"""`kvpeer bench`: how fast this machine, or a link to a peer, moves blocks."""

import json
import mmap
import os
import shlex
from dataclasses import asdict
from enum import StrEnum
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from kvpeer.commands.demo import DEFAULT_MODEL
from kvpeer.console import BadInput, note
from kvpeer.flags import GivenSettings, Json, size_of, with_settings
from kvpeer.plots import check_plot

SMALLEST_BYTES = 2 << 20


class Section(StrEnum):
    SWEEP = "sweep"
    RIVALS = "rivals"
    LINKS = "links"
    LATENCY = "latency"
    SHARING = "sharing"
    SCALE = "scale"
    HOST = "host"
    DISK = "disk"
    MOVING = "moving"
    ROUTE = "route"
    VLLM = "vllm"
    SGLANG = "sglang"
    MODEL = "model"
    IDENTITY = "identity"
    CHAT = "chat"


class DataPath(StrEnum):
    TCP = "TCP"
    CMA = "CMA"


class Contestant(StrEnum):
    MEMCPY = "memcpy"
    STOCK = "stock"
    KVPEER = "kvpeer"
    UNVERIFIED = "kvpeer, unverified"
    CONNECTOR = "PeerConnector"


_MODULES = {Section.VLLM: "engine", Section.MODEL: "first_token"}
_NEEDS = {
    Section.RIVALS: "mooncake or lmcache",
    Section.VLLM: "vllm",
    Section.SGLANG: "sglang",
    Section.MODEL: "transformers",
    Section.IDENTITY: "transformers",
    Section.CHAT: "vllm",
}
_ON_REQUEST = {Section.CHAT}  # Each of their servers takes a minute or more to start.


@with_settings
def bench(
    settings: GivenSettings,
    only: Annotated[
        list[Section] | None, typer.Option(help="Run this section alone. May be repeated.")
    ] = None,
    peer: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Measure the link to this kvpeer node instead. It sends zeros from outside its "
            "pool. The flags of settings apply to this alone.",
        ),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, max=1000, help="Turns for each contestant.")] = 7,
    largest: Annotated[
        str,
        typer.Option(metavar="SIZE", help="The largest load, and the size of each pool in chat."),
    ] = "1GiB",
    shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COUNTxSIZE",
            help="Loads such as 512x2MiB alone, in sweep, rivals, latency, disk and vllm. "
            "May be repeated.",
        ),
    ] = None,
    path: Annotated[
        DataPath | None,
        typer.Option(
            case_sensitive=False,
            help="This data path alone, in sweep, latency and vllm. CMA is the path within a "
            "host, and TCP that between hosts without RDMA.",
        ),
    ] = None,
    contestant: Annotated[
        list[Contestant] | None,
        typer.Option(
            help="Race this one alone against the baseline, in sweep, vllm and chat. kvpeer is "
            "Tier in the first and PeerTier in the others. May be repeated."
        ),
    ] = None,
    against: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="In sweep, race the Tier of this source tree too."),
    ] = None,
    model: Annotated[
        str,
        typer.Option(metavar="NAME", help="The model for the model, identity and chat sections."),
    ] = DEFAULT_MODEL,
    serve_args: Annotated[
        str, typer.Option(metavar="TEXT", help="More arguments for the chat section's vllm serve.")
    ] = "",
    as_json: Json = False,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw the headlines' speeds (.png, .svg or .pdf)."),
    ] = None,
) -> None:
    """Compare kvpeer with its rivals, memcpy, bare NIXL and recomputing, in one run.

    Contestants take turns, source slots are scattered, and every block is checked. The report opens
    with headlines for the largest load of each block size. All of it takes over 20 minutes, which
    --shape, --path and --contestant shorten. A section whose package is missing is left out.

    \b
    sweep    Tier against memcpy, and bare NIXL at its best slicing
    rivals   Tier against Mooncake Store and LMCache (needs either, and root)
    links    How much of 1 Gbit/s a load fills, near and far (needs root)
    latency  One warm block, first contact, an idle node, a first load
    sharing  Several loads at once, and one load from two holders
    scale    Ten times the blocks, slots, peers or loads, and a fence's stall
    host     An attached engine's hits
    disk     The disk, in TMPDIR, against a plain read, and a restart
    moving   A load beside a copy, and a rolling restart
    route    How long a router waits to hear who holds a prompt
    vllm     PeerConnector and PeerTier against the stock tier (needs vLLM)
    sglang   PeerStorage against the file back end and a copy (needs SGLang)
    model    Time to first token against recomputing (needs transformers)
    identity Digests of weights, against sha256sum and a pass (needs transformers)
    chat     Multi-turn chat on two real vllm serve (only with --only chat)

    Each section's module in kvpeer.lab.bench gives its method. That of vllm is engine, and that of
    model is first_token.

    --json prints cores, headlines and rows. A row has section, case, contestant, unit, the median
    with its quartiles low and high, gigabytes_per_s, a ratio to its baseline (above 1 is faster),
    and a detail, which for bare NIXL is the slicing that won. A headline has a measure, what it is
    against, a shape, a value with its unit, and the section and case that it comes from.
    """
    if (most_bytes := size_of("--largest", largest)) < SMALLEST_BYTES:
        raise BadInput("--largest must be at least 2MiB")
    if peer and only:
        raise BadInput("give --peer or --only, not both")
    if settings and not peer:
        raise BadInput("settings apply to --peer alone: the other sections use the defaults")
    if peer and (shape or path or contestant or against):
        raise BadInput("--shape, --path, --contestant and --against do not apply to --peer")
    if against and not (against / "tiering" / "__init__.py").is_file():
        raise BadInput(f"--against {against}: not a source tree of kvpeer, as it has no tiering/")
    if against and only and Section.SWEEP not in only:
        raise BadInput("--against applies to the sweep section alone")
    if serve_args and Section.CHAT not in (only or ()):
        raise BadInput("--serve-args applies to --only chat alone")
    if plot:
        check_plot(plot)
        if only and {Section.SWEEP, Section.VLLM}.isdisjoint(only):
            raise BadInput("--plot draws the sweep and vllm sections, and --only names neither")

    from kvpeer.lab.bench.report import show_report
    from kvpeer.lab.bench.results import Headline, Options, Row

    options = Options(
        repeats,
        most_bytes,
        model,
        peer,
        settings,
        paths=[each.value for each in ([path] if path else DataPath)],
        shapes=[_parse_shape(text, most_bytes) for text in shape or ()],
        contestants=contestant or (),
        against=against and against.resolve(),
        serve_arguments=_split_arguments(serve_args),
    )
    rows: list[Row] = []
    headlines: list[Headline] = []
    for module in ["link"] if peer else _local_modules(only):
        for result in import_module(f"kvpeer.lab.bench.{module}").run(options):
            if isinstance(result, Headline):
                headlines.append(result)
                continue
            if not rows or result.case != rows[-1].case:
                note(f"measured {result.section}: {result.case}")
            rows.append(result)
    if as_json:
        tables = {"headlines": list(map(asdict, headlines)), "rows": list(map(asdict, rows))}
        print(json.dumps({"cores": os.cpu_count(), **tables}))
    else:
        show_report(headlines, rows)
    if plot:
        from kvpeer.lab.bench.plot import save_plot

        save_plot(plot, headlines, rows)


def _parse_shape(text: str, most_bytes: int) -> tuple[int, int]:
    count, _, size = text.partition("x")
    if not (count.isdecimal() and int(count) and size):
        raise BadInput(f"--shape {text}: expected a count and a block's size, such as 512x2MiB")
    block_bytes = size_of("--shape", size)
    if not block_bytes or block_bytes % mmap.PAGESIZE:  # vLLM would round it up.
        raise BadInput(f"--shape {text}: a block must be whole pages of {mmap.PAGESIZE} bytes")
    if int(count) * block_bytes > most_bytes:
        raise BadInput(f"--shape {text} is more than --largest")
    return int(count), block_bytes


def _split_arguments(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise BadInput(f"--serve-args: {error}") from None


def _local_modules(only: list[Section] | None) -> list[str]:
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    modules = []
    for section in dict.fromkeys(only or (s for s in Section if s not in _ON_REQUEST)):
        if not (lack := _lack(section)):
            modules.append(_MODULES.get(section, section.value))
        elif only:
            raise BadInput(f"the {section} section cannot run: {lack}")
        else:
            note(f"leaving out the {section} section: {lack}")
    return modules


def _lack(section: Section) -> str | None:
    from kvpeer.lab.namespaces import obstacle

    packages = _NEEDS.get(section, "")
    if packages and not any(map(find_spec, packages.split(" or "))):
        return f"it needs {packages}, which is not installed"
    return obstacle() if section in (Section.RIVALS, Section.LINKS) else None
