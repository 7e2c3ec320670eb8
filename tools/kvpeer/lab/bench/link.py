"""A user's own link. Every kvpeer node serves blocks of zeros, so no KV is needed or exposed."""

import time
from collections.abc import Iterator
from functools import partial

from kvpeer.client.peers import Deadline, meet, open_tier, parse_peers
from kvpeer.console import Failure
from kvpeer.lab.bench.results import Options, Row, describe, take_turns, timings
from p2p import PeerError
from p2p.core.messages import PING_KEY
from tiering import Reason, Tier

MOST_BYTES = 256 << 20
COUNTS = (1, 64, 1024, 8192)


def run(options: Options) -> Iterator[Row]:
    settings = {"load_timeout_s": 600, **options.settings}
    try:
        peer, (address, *_) = meet(parse_peers(options.peer or ""), settings, Deadline(None))
    except PeerError as error:
        raise Failure(str(error)) from None
    if peer.is_stock:
        raise Failure(f"{address} is vLLM's stock tier, which has no blocks to measure with")
    block_bytes = peer.layout.block_bytes
    most = max(min(options.most_bytes, MOST_BYTES) // block_bytes, 1)
    counts = sorted({min(count, most) for count in COUNTS})
    for name, verify in (("kvpeer, unverified", False), ("kvpeer", True)):
        # One at a time, since `listen` may name a port.
        with open_tier(
            peer, peer.layout, address, max(counts), {**settings, "verify": verify}
        ) as tier:
            for count in counts:
                seconds = take_turns({name: partial(_pull, tier, address, count)}, options.repeats)
                case = describe(count, block_bytes)
                yield from timings("link", case, seconds, size_bytes=count * block_bytes)


def _pull(tier: Tier, address: str, count: int) -> float:
    keys = [PING_KEY + number.to_bytes(4, "big") for number in range(count)]
    tier.clear()
    tier.memory[:, [0, -1]] = 255
    started_at = time.perf_counter()
    with tier.load(keys, address) as load:
        result = load.result()
        seconds = time.perf_counter() - started_at
        if result.reason is not Reason.COMPLETE:
            raise Failure(f"a load ended with {result.reason}: {result.detail}")
        with tier.get(keys) as blocks:
            if any(block.any() for block in blocks):
                raise Failure(f"{address} sent the wrong bytes")
    return seconds
