"""One small block, first contact, and the cost of doing nothing."""

from collections.abc import Iterator
from contextlib import closing

from kvpeer.child import Child
from kvpeer.lab.bench.bare import BareNixl, BareZmq
from kvpeer.lab.bench.results import Options, Row, figure, percentile, take_turns, timings
from kvpeer.lab.bench.sweep import PATHS
from kvpeer.lab.bench.tiers import Holder, Puller

BLOCK_BYTES = 32 << 10
SAMPLES_PER_REPEAT = 200
FLOOR = "bare ZMQ + bare NIXL"


def run(options: Options) -> Iterator[Row]:
    with Child(Holder, 1, BLOCK_BYTES) as holder:
        address = holder.call("address")
        for path, allow_cma in PATHS.items():
            yield from _one_block(options, address, path, allow_cma)

        def first_contact() -> float:
            with closing(Puller(1, BLOCK_BYTES, {})) as puller:
                return puller.pull(address, 1)

        seconds = take_turns({"kvpeer": first_contact}, options.repeats, warm_ups=0)
        yield from timings("latency", "first contact, 1 x 32 KiB", seconds)

        with closing(Puller(1, BLOCK_BYTES, {})) as puller:
            puller.pull(address, 1)
            cores = holder.call("idle_cores", options.repeats / 2)
        yield figure("latency", "idle, with one peer", "kvpeer", "cores", cores)


def _one_block(options: Options, address: str, path: str, allow_cma: bool) -> Iterator[Row]:
    with (
        closing(Puller(1, BLOCK_BYTES, {"allow_cma": allow_cma})) as puller,
        closing(BareNixl(1, BLOCK_BYTES, allow_cma)) as nixl,
        closing(BareZmq()) as zmq,
    ):
        contestants = {
            FLOOR: lambda: zmq.round_trip() + nixl.write(1, threads=1),
            "kvpeer": lambda: puller.pull(address, 1),
        }
        seconds = take_turns(contestants, options.repeats * SAMPLES_PER_REPEAT, warm_ups=20)
    yield from timings("latency", f"{path}, 1 x 32 KiB, p50", seconds, FLOOR)
    tails = {name: [percentile(samples, 0.99)] for name, samples in seconds.items()}
    yield from timings("latency", f"{path}, 1 x 32 KiB, p99", tails, FLOOR)
