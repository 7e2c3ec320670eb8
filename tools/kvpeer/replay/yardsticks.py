"""The hits that two other rules of eviction would have: last use, and knowing the future."""

import heapq
from collections import OrderedDict
from collections.abc import Sequence

from kvpeer.replay.trace import Request


def last_use_hits(
    requests: Sequence[Request], route: Sequence[int], slots: int, with_peers: bool
) -> int:
    pools: list[OrderedDict[bytes, None]] = [OrderedDict() for _ in range(max(route) + 1)]
    hits = 0
    for request, node in zip(requests, route, strict=True):
        own, keys = pools[node], request[:slots]
        sources = [own, *pools] if with_peers else [own]
        found = []
        for key in keys:
            if (holder := next((pool for pool in sources if key in pool), None)) is None:
                break
            found.append((holder, key))
        hits += len(found)
        for pool, key in reversed([*((own, key) for key in keys), *found]):  # Tails go first.
            pool[key] = None
            pool.move_to_end(key)
        while len(own) > slots:
            own.popitem(last=False)
    return hits


def best_hits(
    requests: Sequence[Request], route: Sequence[int], slots: int, with_peers: bool
) -> int:
    """No rule can do better. Peers count as one pool, which holds no block twice."""
    nodes = range(max(route) + 1)
    if with_peers:
        return _with_foresight(requests, slots * len(nodes))
    routed = list(zip(requests, route, strict=True))
    return sum(_with_foresight([r for r, at in routed if at == node], slots) for node in nodes)


def _with_foresight(requests: Sequence[Request], slots: int) -> int:
    """Belady's rule: the block that is needed latest goes. No tail is needed before its head."""
    needed_at: dict[bytes, int] = {}
    next_uses = []
    for number in reversed(range(len(requests))):
        next_uses.append([needed_at.get(key) for key in requests[number]])
        needed_at.update(dict.fromkeys(requests[number], number))
    held: set[bytes] = set()
    latest_first: list[tuple[int, int, bytes]] = []  # Those whose time has passed sink to the end.
    hits = 0
    for request, uses in zip(requests, reversed(next_uses), strict=True):
        hits += len(held.intersection(request))
        held.difference_update(request)
        for depth, (key, use) in enumerate(zip(request, uses, strict=True)):
            if use is not None:
                held.add(key)
                heapq.heappush(latest_first, (-use, -depth, key))
        while len(held) > slots:
            held.remove(heapq.heappop(latest_first)[2])
    return hits
