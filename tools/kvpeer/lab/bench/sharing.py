"""Several loads from one server, and one load from several."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial

from kvpeer import contents
from kvpeer.child import Child
from kvpeer.console import Failure
from kvpeer.lab.bench.results import Options, Row, describe, take_turns, timings
from kvpeer.lab.bench.tiers import Holder, Puller

BLOCK_BYTES = 256 << 10
CLIENTS = 4
SMALL_BLOCKS = 4
THROTTLED_BYTES_PER_S = 100e6


def run(options: Options) -> Iterator[Row]:
    large = max(options.most_bytes // BLOCK_BYTES, CLIENTS)
    with Child(Holder, large + SMALL_BLOCKS, BLOCK_BYTES) as holder:
        address = holder.call("address")
        yield from _several_clients(options, address, large // CLIENTS)
        yield from _small_beside_large(options, address, large)
    yield from _two_holders(options, max(large // 16, CLIENTS))


def _several_clients(options: Options, address: str, count: int) -> Iterator[Row]:
    with ExitStack() as stack:
        clients = [
            stack.enter_context(Child(Puller, count, BLOCK_BYTES, {})) for _ in range(CLIENTS)
        ]

        def pull_all(at_once: bool) -> float:
            if at_once:
                for client in clients:
                    client.begin("load", address, count)
                seconds = max(client.finish() for client in clients)
            else:
                seconds = sum(client.call("load", address, count) for client in clients)
            for client in clients:
                client.call("check", count)
            return float(seconds)

        contestants = {"in turn": partial(pull_all, False), "at once": partial(pull_all, True)}
        seconds = take_turns(contestants, options.repeats)
    case = f"{CLIENTS} clients, each {describe(count, BLOCK_BYTES)}"
    yield from timings("sharing", case, seconds, "in turn", CLIENTS * count * BLOCK_BYTES)


def _small_beside_large(options: Options, address: str, large: int) -> Iterator[Row]:
    keys = contents.keys_of(large + SMALL_BLOCKS)
    seconds: dict[str, list[float]] = {"the large load": [], "the small load": []}
    with closing(Puller(len(keys), BLOCK_BYTES, {})) as puller:
        puller.pull(address, len(keys))
        for _ in range(options.repeats):
            with puller.tier.load(keys[:large], address) as first:
                while first.progress < large // 8 and not first.done():
                    time.sleep(0.001)
                with puller.tier.load(keys[large:], address) as second:
                    results = [first.result(), second.result()]
            if any(result.usable < result.requested for result in results):
                raise Failure(f"a load fell short: {results}")
            for samples, result in zip(seconds.values(), results, strict=True):
                samples.append(result.seconds)
            puller.check(len(keys))
    case = f"{describe(SMALL_BLOCKS, BLOCK_BYTES)} during {describe(large, BLOCK_BYTES)}"
    yield from timings("sharing", case, seconds, "the large load")


def _two_holders(options: Options, count: int) -> Iterator[Row]:
    with (
        Child(Holder, count, BLOCK_BYTES, count, True) as first,
        Child(Holder, count, BLOCK_BYTES, count, True) as second,
        closing(Puller(count, BLOCK_BYTES, {})) as puller,
    ):
        addresses = [holder.call("address") for holder in (first, second)]
        for holder in (first, second):
            holder.call("throttle", THROTTLED_BYTES_PER_S)
        contestants = {
            "one holder": partial(puller.pull, addresses[0], count),
            "two holders": partial(puller.pull, addresses, count),
        }
        seconds = take_turns(contestants, options.repeats, warm_ups=1)
    case = f"{describe(count, BLOCK_BYTES)}, links of {THROTTLED_BYTES_PER_S / 1e6:g} MB/s"
    yield from timings("sharing", case, seconds, "one holder", count * BLOCK_BYTES)
