"""Serves a trace's requests, one at a time, on real tiers in this process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from kvpeer.console import starting_node
from kvpeer.contents import block_for
from kvpeer.ports import reserve_port
from kvpeer.replay.trace import Request
from tiering import Layout, Reason, Tier

BLOCK_BYTES = 256
PATIENCE_S = 30.0  # The nodes share one machine, and its pauses must not count as misses.


@dataclass
class Tally:
    hits: list[int] = field(default_factory=list)  # For each request, the blocks not recomputed.
    fetched_blocks: int = 0  # From peers' pools and disks.
    disk_blocks: int = 0  # From the node's own disk.
    wrong_blocks: int = 0
    failed_loads: int = 0


@contextmanager
def reserved_addresses(count: int) -> Iterator[list[str]]:
    with ExitStack() as stack:
        yield [f"127.0.0.1:{reserve_port(stack)}" for _ in range(count)]


@dataclass(frozen=True)
class _Node:
    pool: Tier
    # A disk evicts as a pool does and serves peers too, so a second tier counts the same hits.
    disk: Tier | None


def serve_trace(
    requests: Sequence[Request],
    route: Sequence[int],
    blocks_per_node: int,
    *,
    disk_blocks_per_node: int = 0,
    with_peers: bool,
    progress: Callable[[int], None],
) -> Tally:
    # A store that holds the whole trace never evicts, so a larger one would only waste memory.
    distinct = len(set().union(*requests))
    slots, disk_slots = min(blocks_per_node, distinct), min(disk_blocks_per_node, distinct)
    count, tally = max(route) + 1, Tally()
    with ExitStack() as stack:
        with reserved_addresses(2 * count) as addresses, starting_node():
            pools, disks = addresses[:count], addresses[count:]
            members = (addresses if disk_slots else pools) if with_peers else []
            nodes = []
            for pool_at, disk_at in zip(pools, disks, strict=True):
                peers = [member for member in members if member != disk_at]
                pool = stack.enter_context(_open_tier(pool_at, peers, slots))
                disk = (
                    stack.enter_context(_open_tier(disk_at, [], disk_slots)) if disk_slots else None
                )
                nodes.append(_Node(pool, disk))
        for request, node in zip(requests, route, strict=True):
            _serve(nodes[node], request[:slots], tally)
            progress(len(tally.hits))
    return tally


def _open_tier(address: str, peers: list[str], slots: int) -> Tier:
    return Tier(
        Layout(block_bytes=BLOCK_BYTES),
        capacity=slots * BLOCK_BYTES,
        listen=address,
        peers=peers,
        evacuate_timeout_s=0,
        stall_timeout_s=PATIENCE_S,
        load_timeout_s=2 * PATIENCE_S,
        peer_timeout_s=2 * PATIENCE_S,
    )


def _serve(node: _Node, keys: list[bytes], tally: Tally) -> None:
    """Do as an engine does: load what can be had, check it, then compute and store the rest."""
    tier, contents = node.pool, [block_for(key, BLOCK_BYTES) for key in keys]
    with ExitStack() as pins:  # They last for the whole request, so that it counts as one use.
        if node.disk:
            on_disk = pins.enter_context(node.disk.get(keys))
            tally.disk_blocks += max(len(on_disk) - tier.match(keys), 0)
            reservation = pins.enter_context(tier.reserve(keys[: len(on_disk)]))
            reservation.fill(on_disk, 0)
            reservation.commit()
        result = pins.enter_context(tier.load(keys)).result()
        blocks = pins.enter_context(tier.get(keys))
        hits = len(blocks)
        tally.wrong_blocks += sum(
            blocks[at].tobytes() != contents[at].tobytes() for at in range(hits)
        )
        tier.put(keys, contents[hits:], start=hits)
        if node.disk:
            node.disk.put(keys, contents)
    tally.hits.append(hits)
    tally.fetched_blocks += result.fetched
    tally.failed_loads += result.reason not in (Reason.COMPLETE, Reason.MISS)
