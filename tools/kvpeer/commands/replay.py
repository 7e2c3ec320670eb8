"""`kvpeer replay`: what fetching from peers would buy on a trace of real traffic."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from kvpeer.console import BadInput, Failure, note, progress_bar, say, show_table
from kvpeer.flags import Json

MAX_NODES = 32
PROGRESS_LINE_EVERY_S = 10


class Route(StrEnum):
    ROUND_ROBIN = "round-robin"
    AFFINITY = "affinity"


def replay(
    trace: Annotated[
        Path,
        typer.Argument(metavar="TRACE", help="JSON lines in Mooncake's format, with hash_ids."),
    ],
    nodes: Annotated[int, typer.Option(metavar="N", help=f"How many nodes, up to {MAX_NODES}.")],
    blocks_per_node: Annotated[int, typer.Option(metavar="B", help="The size of each pool.")],
    route: Annotated[Route, typer.Option(help="How requests reach nodes.")] = Route.ROUND_ROBIN,
    limit: Annotated[
        int | None, typer.Option(metavar="REQUESTS", help="Stop after this many requests.")
    ] = None,
    as_json: Json = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the hit ratios, as PNG, SVG or PDF.")
    ] = None,
) -> None:
    """Measure what peers would buy on a request trace.

    Serves the trace on real tiers in this process, once alone and once with peers, and checks
    every block. Exits with 1 if any block was wrong.
    """
    from kvpeer.plots import check_plot
    from kvpeer.replay import routing
    from kvpeer.replay.plot import save_plot
    from kvpeer.replay.trace import read_trace

    if not 1 <= nodes <= MAX_NODES:
        raise BadInput(f"--nodes must be from 1 to {MAX_NODES}, not {nodes}")
    for flag, count in [("--blocks-per-node", blocks_per_node), ("--limit", limit)]:
        if count is not None and count < 1:
            raise BadInput(f"{flag} must be at least 1, not {count}")
    if plot:
        check_plot(plot)
    requests = read_trace(trace, limit)
    router = routing.affinity if route is Route.AFFINITY else routing.round_robin
    servers = router(requests, nodes)

    os.environ.setdefault("UCX_NET_DEVICES", "lo")  # Every node is on this machine.
    from kvpeer.replay.fleet import Tally, serve_trace

    def run(label: str, with_peers: bool) -> Tally:
        with _progress(label, len(requests)) as progress:
            return serve_trace(
                requests, servers, blocks_per_node, with_peers=with_peers, progress=progress
            )

    alone, together = run("Alone", with_peers=False), run("With peers", with_peers=True)

    lengths = [len(request) for request in requests]
    blocks = sum(lengths)
    wrong_blocks = alone.wrong_blocks + together.wrong_blocks
    hits = {"Alone": alone.hits, "With peers": together.hits}
    fleet = f"{nodes} nodes of {blocks_per_node:,} blocks, {route} routing"
    if as_json:
        report = {
            "requests": len(requests),
            "blocks": blocks,
            "nodes": nodes,
            "blocks_per_node": blocks_per_node,
            "route": route,
            "local_hit_ratio": sum(alone.hits) / blocks,
            "hit_ratio": sum(together.hits) / blocks,
            "fetched_blocks": together.fetched_blocks,
            "failed_loads": together.failed_loads,
            "wrong_blocks": wrong_blocks,
        }
        print(json.dumps(report), flush=True)
    else:
        say(f"{len(requests):,} requests and {blocks:,} blocks on {fleet}")
        show_table(
            ["", "Hit ratio", "Blocks recomputed"],
            [(name, f"{sum(n) / blocks:.1%}", f"{blocks - sum(n):,}") for name, n in hits.items()],
        )
        say(f"{together.fetched_blocks:,} blocks came from peers; {wrong_blocks:,} were wrong")
    if together.failed_loads:
        note(f"kvpeer: {together.failed_loads:,} loads failed, so the ratio with peers is too low")
    if plot:
        save_plot(plot, fleet, lengths, hits)
    if wrong_blocks:
        raise Failure(f"{wrong_blocks:,} blocks did not hold the bytes stored under their keys")


@contextmanager
def _progress(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal. A replay takes minutes, so a log gets a line now and then."""
    if sys.stderr.isatty():
        with progress_bar(label, total) as bar:
            yield bar
        return
    next_line_at = time.monotonic() + PROGRESS_LINE_EVERY_S

    def line(done: int) -> None:
        nonlocal next_line_at
        if done == total or time.monotonic() >= next_line_at:
            note(f"{label}: {done:,} of {total:,} requests")
            next_line_at = time.monotonic() + PROGRESS_LINE_EVERY_S

    yield line
