"""Throughput through `Tier`, against memcpy, bare NIXL and another version of kvpeer.

Bare NIXL runs at its best slicing. A heat tries several numbers of threads and sizes of write,
kvpeer's among them. The three fastest take turns with the other contestants, and the best median
counts. For `--against`, a server and a client import that tree's library.
"""

import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from kvpeer.child import Child
from kvpeer.lab.bench.bare import BareNixl
from kvpeer.lab.bench.results import Headline, Options, Row, describe, take_turns, timings
from kvpeer.lab.bench.trees import build_from

ALLOWS_CMA = {"CMA": True, "TCP": False}
COUNTS = {32 << 10: (1, 64, 1024, 8192), 256 << 10: (1, 64, 1024), 2 << 20: (1, 64, 512)}
BARE, OTHER = "bare NIXL", "other tree"
HEADLINES = {"kvpeer, unverified": "Tier, unverified", "kvpeer": "Tier"}

Pulls = dict[str, Callable[[int], float]]  # Each takes a count of blocks, and gives seconds.


def run(options: Options) -> Iterator[Row | Headline]:
    for block_bytes, counts in options.counts(COUNTS).items():
        for path in options.paths:
            with ExitStack() as stack:
                sizes = (counts[-1], block_bytes, ALLOWS_CMA[path])
                bare = stack.enter_context(closing(BareNixl(*sizes)))
                pulls = _open_tiers(options, stack, *sizes)
                for count in counts:
                    yield from (rows := _race(options, bare, pulls, path, count, block_bytes))
            for row in rows if path == options.paths[0] else ():
                if measure := HEADLINES.get(row.contestant):
                    yield Headline.speed(measure, row, describe(counts[-1], block_bytes))


def _open_tiers(
    options: Options, stack: ExitStack, slots: int, block_bytes: int, allow_cma: bool
) -> Pulls:
    def start(tree: Path | None, side: str, *arguments: object) -> Child:
        return stack.enter_context(Child(build_from, tree, side, slots, block_bytes, *arguments))

    wanted: dict[str, Path | None] = {name: None for name in HEADLINES if options.wants(name)}
    if options.against:
        wanted = {OTHER: options.against, **wanted}
    holders = {tree: start(tree, "Holder") for tree in set(wanted.values())}
    pulls: Pulls = {}
    for name, tree in wanted.items():
        settings = {"allow_cma": allow_cma, "verify": name != "kvpeer, unverified"}
        puller = start(tree, "Puller", settings)
        pulls[name] = partial(puller.call, "pull", holders[tree].call("address"))
        pulls[name](1)  # So that nothing is still starting while bare NIXL's slicing is chosen.
    return pulls


def _race(
    options: Options, bare: BareNixl, pulls: Pulls, path: str, count: int, block_bytes: int
) -> list[Row]:
    writes = {str(way): partial(bare.write, slicing=way) for way in bare.fastest_slicings(count)}
    copies = {"memcpy": bare.memcpy} if options.wants("memcpy") else {}
    contestants: Pulls = {**copies, **writes, **pulls}
    turns = {name: partial(move, count) for name, move in contestants.items()}
    seconds = take_turns(turns, options.repeats)
    best = min(writes, key=lambda way: statistics.median(seconds[way]))
    seconds[BARE] = seconds[best]

    case = f"{path}, {describe(count, block_bytes)}"
    shown = {name: seconds[name] for name in (*copies, BARE, *pulls)}
    rows = timings("sweep", case, shown, BARE, count * block_bytes)
    if OTHER in pulls and "kvpeer" in pulls:
        versions = {name: seconds[name] for name in (OTHER, "kvpeer")}
        rows += timings("sweep", f"{case}, by version", versions, OTHER)
    return [replace(row, detail=best) if row.contestant == BARE else row for row in rows]
