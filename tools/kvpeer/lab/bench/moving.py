"""What a copy costs a foreground load, and what a rolling restart costs the hit ratio."""

import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing

from kvpeer.child import Child
from kvpeer.console import Failure
from kvpeer.lab import rolling
from kvpeer.lab.bench.results import Options, Row, describe, figure, take_turns, timings
from kvpeer.lab.bench.tiers import Holder, Puller

BLOCK_BYTES = 256 << 10
LOAD_BLOCKS = 64  # About a thousand tokens of a small model.
LOADS_ALONE = 100


class Receiver(Puller):
    """Runs in a child."""

    def address(self) -> str:
        return self.tier.address

    def stored(self) -> int:
        return self.tier.status().pool.stored or 0


def run(options: Options) -> Iterator[Row]:
    yield from _beside_a_copy(options, max(options.most_bytes // BLOCK_BYTES, 4 * LOAD_BLOCKS))
    runs = {"undisturbed": (False, list[str]()), "evacuating": (True, [])}
    runs["not evacuating"] = (True, ["--evacuate-timeout-s", "0"])
    for name, how in runs.items():
        ratio = rolling.hit_ratio(*how)
        yield figure("moving", "hit ratio, restarting three nodes in turn", name, "%", 100 * ratio)


def _beside_a_copy(options: Options, count: int) -> Iterator[Row]:
    """Each figure is a mean over loads that run back to back, so those that meet a piece count."""
    with ExitStack() as stack:
        source = stack.enter_context(Child(Holder, count, BLOCK_BYTES)).call("address")
        receiver = stack.enter_context(Child(Receiver, count, BLOCK_BYTES, {}))
        puller = stack.enter_context(closing(Puller(LOAD_BLOCKS, BLOCK_BYTES, {})))

        def alone() -> float:
            return statistics.mean(puller.pull(source, LOAD_BLOCKS) for _ in range(LOADS_ALONE))

        def during() -> float:
            command = [sys.executable, "-m", "kvpeer", "copy", source, receiver.call("address")]
            seconds = []
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as copy:
                while (stored := receiver.call("stored")) < count and copy.poll() is None:
                    took_s = puller.pull(source, LOAD_BLOCKS)
                    seconds += [took_s] if stored else []
            if copy.returncode or not seconds:
                raise Failure("the copy failed, or ended before a load could run beside it")
            receiver.call("check", count)
            return statistics.mean(seconds)

        seconds = take_turns({"alone": alone, "during a copy": during}, options.repeats, warm_ups=1)
    case = f"{describe(LOAD_BLOCKS, BLOCK_BYTES)} from a node that is copying {count:,} blocks"
    yield from timings("moving", case, seconds, "alone")
