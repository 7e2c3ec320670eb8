"""One small block, first contact, a first load, and the cost of doing nothing."""

import time
from collections.abc import Iterator
from contextlib import closing

from kvpeer.child import Child
from kvpeer.lab.bench.bare import BareNixl, BareZmq, Slicing
from kvpeer.lab.bench.results import (
    Headline,
    Options,
    Row,
    describe,
    figure,
    percentile,
    take_turns,
    timings,
)
from kvpeer.lab.bench.sweep import ALLOWS_CMA, COUNTS
from kvpeer.lab.bench.tiers import Holder, Puller

BLOCK_BYTES = 32 << 10
SAMPLES_PER_REPEAT = 200
UP_FOR_S = 3  # Less than any engine takes to load its model.
MOST_FRESH_POOLS = 5  # Each is waited for.
FLOOR = "bare ZMQ + bare NIXL"


def run(options: Options) -> Iterator[Row | Headline]:
    with Child(Holder, 1, BLOCK_BYTES) as holder:
        address = holder.call("address")
        for path in options.paths:
            yield from _one_block(options, address, path, ALLOWS_CMA[path])

        def first_contact() -> float:
            with closing(Puller(1, BLOCK_BYTES, {})) as puller:
                return puller.pull(address, 1)

        seconds = take_turns({"kvpeer": first_contact}, options.repeats, warm_ups=0)
        yield from timings("latency", "first contact, 1 x 32 KiB", seconds)

        with closing(Puller(1, BLOCK_BYTES, {})) as puller:
            puller.pull(address, 1)
            cores = holder.call("idle_cores", options.repeats / 2)
        yield (idle := figure("latency", "idle, with one peer", "kvpeer", "cores", cores))
        yield Headline.amount("An idle node", idle)
    yield from _first_load(options)


def _one_block(
    options: Options, address: str, path: str, allow_cma: bool
) -> Iterator[Row | Headline]:
    with (
        closing(Puller(1, BLOCK_BYTES, {"allow_cma": allow_cma})) as puller,
        closing(BareNixl(1, BLOCK_BYTES, allow_cma)) as nixl,
        closing(BareZmq()) as zmq,
    ):
        contestants = {
            FLOOR: lambda: zmq.round_trip() + nixl.write(1, Slicing(1, 1)),
            "kvpeer": lambda: puller.pull(address, 1),
        }
        seconds = take_turns(contestants, options.repeats * SAMPLES_PER_REPEAT, warm_ups=20)
    yield from (rows := timings("latency", f"{path}, 1 x 32 KiB, p50", seconds, FLOOR))
    if path == options.paths[0]:
        yield Headline.cost("One warm block", rows[-1], "the time")
    tails = {name: [percentile(samples, 0.99)] for name, samples in seconds.items()}
    yield from timings("latency", f"{path}, 1 x 32 KiB, p99", tails, FLOOR)


def _first_load(options: Options) -> Iterator[Row | Headline]:
    """The largest load, into a new process's pool and then into the same pool again."""
    shapes = [(counts[-1], size) for size, counts in options.counts(COUNTS).items()]
    count, block_bytes = max(shapes, key=lambda shape: shape[0] * shape[1])
    path = options.paths[0]
    settings = {"allow_cma": ALLOWS_CMA[path]}
    seconds: dict[str, list[float]] = {"first load": [], "warm load": []}
    with Child(Holder, count, block_bytes) as holder:
        address = holder.call("address")
        for _ in range(min(options.repeats, MOST_FRESH_POOLS)):
            with Child(Puller, count, block_bytes, settings) as puller:
                puller.call("check", 0)  # It has started.
                time.sleep(UP_FOR_S)
                for samples in seconds.values():
                    samples.append(puller.call("pull", address, count))
    case = f"{path}, {describe(count, block_bytes)}, {UP_FOR_S} s after start-up"
    yield from (rows := timings("latency", case, seconds, "warm load", count * block_bytes))
    yield Headline.cost("A first load", rows[0], "the time")
