"""Throughput through `Tier` for each block size and count, against memcpy and bare NIXL."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial

from kvpeer.child import Child
from kvpeer.lab.bench.bare import THREADS, BareNixl
from kvpeer.lab.bench.results import Options, Row, describe, take_turns, timings
from kvpeer.lab.bench.tiers import Holder, Puller

PATHS = {"CMA": True, "TCP": False}
COUNTS = {32 << 10: (1, 64, 1024, 8192), 256 << 10: (1, 64, 1024), 2 << 20: (1, 64, 512)}


def run(options: Options) -> Iterator[Row]:
    for block_bytes, counts in COUNTS.items():
        fitting = [count for count in counts if count * block_bytes <= options.most_bytes]
        for path, allow_cma in PATHS.items() if fitting else ():
            yield from _sweep(options, path, allow_cma, block_bytes, fitting)


def _sweep(
    options: Options, path: str, allow_cma: bool, block_bytes: int, counts: list[int]
) -> Iterator[Row]:
    with ExitStack() as stack:
        holder = stack.enter_context(Child(Holder, max(counts), block_bytes))
        bare = stack.enter_context(closing(BareNixl(max(counts), block_bytes, allow_cma)))
        pullers = {}
        for name, verify in (("kvpeer, unverified", False), ("kvpeer", True)):
            puller = Puller(max(counts), block_bytes, {"allow_cma": allow_cma, "verify": verify})
            pullers[name] = stack.enter_context(closing(puller))
        address = holder.call("address")

        for count in counts:
            contestants: dict[str, Callable[[], float]] = {"memcpy": partial(bare.memcpy, count)}
            contestants |= {
                str(threads): partial(bare.write, count, threads) for threads in THREADS
            }
            contestants |= {name: partial(p.pull, address, count) for name, p in pullers.items()}
            seconds = take_turns(contestants, options.repeats)
            best = min((seconds.pop(str(threads)) for threads in THREADS), key=statistics.median)
            seconds = {"memcpy": seconds.pop("memcpy"), "bare NIXL": best, **seconds}
            case = f"{path}, {describe(count, block_bytes)}"
            yield from timings("sweep", case, seconds, "bare NIXL", count * block_bytes)
