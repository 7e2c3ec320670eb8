"""Serves a trace's requests, one at a time, on real tiers in this process."""

import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from hashlib import blake2b

from kvpeer.console import starting_node
from kvpeer.contents import block_for
from kvpeer.replay.trace import Request
from tiering import Layout, Reason, Tier

BLOCK_BYTES = 256
PATIENCE_S = 30.0  # The nodes share one machine, and its pauses must not count as misses.


@dataclass
class Tally:
    hits: list[int] = field(default_factory=list)  # For each request, the blocks not recomputed.
    fetched_blocks: int = 0
    wrong_blocks: int = 0
    failed_loads: int = 0


@contextmanager
def reserved_addresses(count: int) -> Iterator[list[str]]:
    """Loopback addresses that only a listener which asks for them by number can take."""
    with ExitStack() as stack:
        holders = [stack.enter_context(socket.socket()) for _ in range(count)]
        for holder in holders:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
        yield [f"127.0.0.1:{holder.getsockname()[1]}" for holder in holders]


def serve_trace(
    requests: Sequence[Request],
    route: Sequence[int],
    blocks_per_node: int,
    *,
    with_peers: bool,
    progress: Callable[[int], None],
) -> Tally:
    # A pool that holds the whole trace never evicts, so a larger one would only waste memory.
    slots = min(blocks_per_node, len(set().union(*requests)))
    tally = Tally()
    with ExitStack() as stack:
        with reserved_addresses(max(route) + 1) as addresses, starting_node():
            peers = addresses if with_peers else []
            tiers = [stack.enter_context(_open_tier(at, peers, slots)) for at in addresses]
        for request, node in zip(requests, route, strict=True):
            _serve(tiers[node], [_key_of(block) for block in request[:slots]], tally)
            progress(len(tally.hits))
    return tally


def _open_tier(address: str, peers: list[str], slots: int) -> Tier:
    return Tier(
        Layout(block_bytes=BLOCK_BYTES),
        capacity=slots * BLOCK_BYTES,
        listen=address,
        peers=peers,
        stall_timeout_s=PATIENCE_S,
        load_timeout_s=2 * PATIENCE_S,
        peer_timeout_s=2 * PATIENCE_S,
    )


def _key_of(block_id: str) -> bytes:
    return blake2b(block_id.encode(errors="surrogatepass"), digest_size=16).digest()


def _serve(tier: Tier, keys: list[bytes], tally: Tally) -> None:
    """Do as an engine does: load what can be had, check it, then compute and store the rest."""
    contents = [block_for(key, BLOCK_BYTES) for key in keys]
    with tier.load(keys) as load:
        result = load.result()
        with tier.get(keys) as blocks:
            hits = len(blocks)
            tally.wrong_blocks += sum(
                blocks[index].tobytes() != contents[index].tobytes() for index in range(hits)
            )
        tier.put(keys, contents[hits:], start=hits)
    tally.hits.append(hits)
    tally.fetched_blocks += result.fetched
    tally.failed_loads += result.reason not in (Reason.COMPLETE, Reason.MISS)
