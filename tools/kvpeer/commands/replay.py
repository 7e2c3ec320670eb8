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

ALONE, TOGETHER = "Alone", "With peers"
ALONE_WITH_DISK, TOGETHER_WITH_DISK = "Alone, with a disk", "With peers and disks"
_RATIO_FIELDS = {
    ALONE: "local_hit_ratio",
    TOGETHER: "hit_ratio",
    ALONE_WITH_DISK: "local_disk_hit_ratio",
    TOGETHER_WITH_DISK: "disk_hit_ratio",
}


class Route(StrEnum):
    ROUND_ROBIN = "round-robin"
    AFFINITY = "affinity"


def replay(
    trace: Annotated[
        Path,
        typer.Argument(metavar="TRACE", help="A trace from Mooncake, Bailian or Dynamo."),
    ],
    nodes: Annotated[int, typer.Option(metavar="N", help=f"How many nodes, up to {MAX_NODES}.")],
    blocks_per_node: Annotated[int, typer.Option(metavar="B", help="The size of each pool.")],
    disk_blocks_per_node: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Run both again with a disk under each pool. It gets all that its pool stores, "
            "evicts as a pool does, and serves peers too. No file is written.",
        ),
    ] = None,
    route: Annotated[
        Route,
        typer.Option(
            help="round-robin is a plain load balancer. affinity is a prefix-aware router: a "
            "request follows the latest that shares its longest prefix, if that is at least half "
            "of the earlier one and its node has had under about 1.25 times the mean number of "
            "requests. Others go to the node that has had the fewest."
        ),
    ] = Route.ROUND_ROBIN,
    limit: Annotated[
        int | None, typer.Option(metavar="REQUESTS", help="Stop after this many requests.")
    ] = None,
    as_json: Json = False,
    plot: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Draw the hit ratios as PNG, SVG or PDF. It needs matplotlib."
        ),
    ] = None,
) -> None:
    """Measure what peers and disks would buy on a request trace.

    Serves the trace one request at a time on real tiers in this process, once alone and once with
    peers, with the same routing. It measures hits, not speed. Blocks are 256 bytes, and each that
    is reused is checked. Exits with 1 if any was wrong. Beside each hit ratio are the one that
    evicting by last use would give, and the best that any rule could.

    A trace has one JSON object a line, or is one array, and may be gzipped. Only the ids of each
    prompt's blocks are read: hash_ids (Mooncake, Bailian) or request.replay.input_sequence_hashes
    (Dynamo). A block is reused only after the same blocks, so an id may name its text or its whole
    prefix. Records with no ids are skipped and counted. A trace may have 512 MiB of text, and a
    record 16 MiB and 65,536 ids.

    \b
        {"timestamp": 0, "input_length": 1400, "hash_ids": [0, 14, 15]}

    \b
    --json prints these, beside requests, blocks and the flags:
      local_hit_ratio  The share of blocks found in a leading run, alone
      hit_ratio        The same with peers
      fetched_blocks   Those that came from a peer, with no disks
      failed_loads     Loads that ended in neither a hit nor a miss
      wrong_blocks     Blocks with wrong contents
    With disks it adds local_disk_hit_ratio, disk_hit_ratio, and disk_blocks,
    which came from a node's own disk in the run with peers. Each ratio also
    comes with last_use_ and with best_ before its name.
    """
    from kvpeer.plots import check_plot
    from kvpeer.replay import routing, yardsticks
    from kvpeer.replay.plot import save_plot
    from kvpeer.replay.trace import read_trace

    if not 1 <= nodes <= MAX_NODES:
        raise BadInput(f"--nodes must be from 1 to {MAX_NODES}, not {nodes}")
    sizes = {"--blocks-per-node": blocks_per_node, "--disk-blocks-per-node": disk_blocks_per_node}
    for flag, count in {**sizes, "--limit": limit}.items():
        if count is not None and count < 1:
            raise BadInput(f"{flag} must be at least 1, not {count}")
    if plot:
        check_plot(plot)
    requests, skipped = read_trace(trace, limit)
    if skipped:
        note(f"kvpeer: {trace}: skipped {skipped:,} records that have no ids of blocks")
    router = routing.affinity if route is Route.AFFINITY else routing.round_robin
    servers = router(requests, nodes)

    os.environ.setdefault("UCX_NET_DEVICES", "lo")  # Every node is on this machine.
    from kvpeer.replay.fleet import Tally, serve_trace

    runs = {ALONE: (False, 0), TOGETHER: (True, 0)}
    fleet = f"{nodes} nodes of {blocks_per_node:,} blocks"
    if disk := disk_blocks_per_node:
        runs |= {ALONE_WITH_DISK: (False, disk), TOGETHER_WITH_DISK: (True, disk)}
        fleet += f" and disks of {disk:,}"
    fleet += f", {route} routing"
    tallies: dict[str, Tally] = {}
    compared: dict[str, dict[str, int]] = {}  # The hits of each run, by the prefix of their field.
    for label, (with_peers, disk_blocks) in runs.items():
        with _progress(label, len(requests)) as progress:
            tallies[label] = serve_trace(
                requests,
                servers,
                blocks_per_node,
                disk_blocks_per_node=disk_blocks,
                with_peers=with_peers,
                progress=progress,
            )
        alike = requests, servers, max(blocks_per_node, disk_blocks), with_peers
        compared[label] = {
            "": sum(tallies[label].hits),
            "last_use_": yardsticks.last_use_hits(*alike),
            "best_": yardsticks.best_hits(*alike),
        }

    lengths = [len(request) for request in requests]
    blocks, fetched_blocks = sum(lengths), tallies[TOGETHER].fetched_blocks
    wrong_blocks = sum(tally.wrong_blocks for tally in tallies.values())
    failed_loads = sum(tally.failed_loads for tally in tallies.values())
    hits = {label: tally.hits for label, tally in tallies.items()}
    if as_json:
        report = {
            "requests": len(requests),
            "blocks": blocks,
            "nodes": nodes,
            "blocks_per_node": blocks_per_node,
            "route": route,
            **{
                prefix + _RATIO_FIELDS[label]: count / blocks
                for label, counts in compared.items()
                for prefix, count in counts.items()
            },
            "fetched_blocks": fetched_blocks,
            "failed_loads": failed_loads,
            "wrong_blocks": wrong_blocks,
        }
        if disk:
            report["disk_blocks_per_node"] = disk
            report["disk_blocks"] = tallies[TOGETHER_WITH_DISK].disk_blocks
        print(json.dumps(report), flush=True)
    else:
        say(f"{len(requests):,} requests and {blocks:,} blocks on {fleet}")
        show_table(
            ["", "Hit ratio", "By last use", "Best possible", "Blocks recomputed"],
            [
                (label, *(f"{n / blocks:.1%}" for n in counts.values()), f"{blocks - counts['']:,}")
                for label, counts in compared.items()
            ],
        )
        say(f"{fetched_blocks:,} blocks came from peers; {wrong_blocks:,} were wrong")
        if disk:
            last = tallies[TOGETHER_WITH_DISK]
            say(
                f"With disks, {last.disk_blocks:,} came from a node's own disk "
                f"and {last.fetched_blocks:,} from peers"
            )
    if failed_loads:
        note(f"kvpeer: {failed_loads:,} loads failed, so the ratio with peers is too low")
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
