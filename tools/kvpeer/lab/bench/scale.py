"""Ten times the blocks, slots or peers should cost the same for each block."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial

from kvpeer.child import Child
from kvpeer.lab.bench import fence, growth
from kvpeer.lab.bench.results import Options, Row, take_turns, timings
from kvpeer.lab.bench.tiers import Holder, Puller

BLOCK_BYTES = 4 << 10  # Small, so that the cost measured is the protocol's and not the copy's.
BLOCKS = 4096
PEERS = 4
MILLION = 1_000_000


def run(options: Options) -> Iterator[Row]:
    blocks = min(BLOCKS, options.most_bytes // BLOCK_BYTES // 10)
    with ExitStack() as stack:

        def pair(count: int, slots: int, peers: int) -> tuple[Puller, str]:
            address = stack.enter_context(Child(Holder, count, BLOCK_BYTES, slots)).call("address")
            pullers = [Puller(slots, BLOCK_BYTES, {}) for _ in range(peers)]
            for puller in pullers:
                stack.enter_context(closing(puller)).pull(address, 1)
            return pullers[0], address

        def per_thousand(puller: Puller, address: str, count: int) -> float:
            return puller.pull(address, count) * 1000 / count

        base = pair(10 * blocks, 10 * blocks, PEERS)
        contestants = {
            "base": partial(per_thousand, *base, blocks),
            "10 x the blocks": partial(per_thousand, *base, 10 * blocks),
            "10 x the slots": partial(
                per_thousand, *pair(10 * blocks, 100 * blocks, PEERS), blocks
            ),
            "10 x the peers": partial(
                per_thousand, *pair(10 * blocks, 10 * blocks, 10 * PEERS), blocks
            ),
        }
        seconds = take_turns(contestants, options.repeats)
    case = f"each 1,000 blocks; base is {blocks:,} blocks, {10 * blocks:,} slots, {PEERS} peers"
    yield from timings("scale", case, seconds, "base")
    yield from _first_contact(options)
    yield from growth.run(options)
    yield from fence.run(options)


def _first_contact(options: Options) -> Iterator[Row]:
    def connect(address: str, slots: int) -> float:
        with closing(Puller(slots, BLOCK_BYTES, {})) as puller:
            return puller.pull(address, 1)

    with (
        Child(Holder, 1, BLOCK_BYTES, 1000) as small,
        Child(Holder, 1, BLOCK_BYTES, MILLION) as large,
    ):
        contestants = {
            "1,000 slots": partial(connect, small.call("address"), 1000),
            "1,000,000 slots": partial(connect, large.call("address"), MILLION),
        }
        seconds = take_turns(contestants, options.repeats)
    yield from timings("scale", "first contact", seconds, "1,000 slots")
