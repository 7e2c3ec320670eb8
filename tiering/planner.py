"""Which of a load's missing blocks to ask for next, and from whom."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tiering.fleet import Fleet
from tiering.load import LoadState
from tiering.search import Search
from tiering.transfer import Transfer

# With several holders, each takes a share that should last it this long, and another when that
# one is done. A faster holder comes back sooner for larger shares.
SHARE_S = 0.05
FIRST_SHARE_BYTES = 2 << 20
SHARES_IN_FLIGHT = 2


@dataclass
class Plan:
    fetches: list[tuple[str, list[bytes]]] = field(default_factory=list)
    joins: dict[Transfer, None] = field(default_factory=dict)  # Others' transfers to wait for.


def plan(fleet: Fleet, load: LoadState, search: Search, incoming: Mapping[bytes, Transfer]) -> Plan:
    """Blocks are given out in prefix order, up to the first that nobody is known to hold."""
    result = Plan()
    running = [transfer for transfer in load.transfers if not transfer.is_over]
    asked = {key for t in running if t.starter is load for key in t.fetch.keys}
    shares = _open_shares(fleet, load, search, running)
    result.fetches = [(peer, keys) for peer, _, keys in shares]
    holdings = list(search.holders.values())
    for key, position in load.missing.items():
        if key in asked:
            continue
        other = incoming.get(key)
        if other and (other in result.joins or _can_join(load, search, other)):
            result.joins[other] = None
            continue
        for peer, size, keys in shares:
            if search.holders[peer][position] and len(keys) < size:
                keys.append(key)
                break
        else:
            is_hole = not any(hits[position] for hits in holdings)
            if is_hole or all(len(keys) >= size for _, size, keys in shares):
                break
    result.fetches = [(peer, keys) for peer, keys in result.fetches if keys]
    return result


def _open_shares(
    fleet: Fleet, load: LoadState, search: Search, running: list[Transfer]
) -> list[tuple[str, int, list[bytes]]]:
    """An empty share, with its size, for each fetch that could be started now."""
    if len(search.holders) == 1 and search.is_over:
        return [(peer, len(load.missing), []) for peer in search.holders]
    shares: list[tuple[str, int, list[bytes]]] = []
    for turn in range(SHARES_IN_FLIGHT):
        for peer in search.holders:
            if sum(t.starter is load and t.fetch.peer == peer for t in running) <= turn:
                size = share_blocks(fleet, peer, len(load.missing), len(search.holders))
                shares.append((peer, size, []))
    return shares


def share_blocks(fleet: Fleet, peer: str, blocks_left: int, holders: int) -> int:
    block_bytes = fleet.context.endpoint.block_len
    by_speed = (fleet.policy.record(peer).bytes_per_s or 0) * SHARE_S / block_bytes
    # An estimate may be stale, so no holder gets much of what is left at once.
    most = blocks_left / (2 * SHARES_IN_FLIGHT * max(holders, 2))
    return int(max(min(by_speed, most), FIRST_SHARE_BYTES / block_bytes, 1))


def _can_join(load: LoadState, search: Search, other: Transfer) -> bool:
    """A load does not wait on another's producer, or on a peer of another's that has gone quiet."""
    if other.fetch.offer is not None:
        return load.claim is not None and load.claim.offer == other.fetch.offer
    return other.fetch.peer in search.holders or not other.is_quiet()
