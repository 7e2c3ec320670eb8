"""Which node serves each request.

A route depends on the trace alone, so the runs with and without peers get exactly the same one.
"""

from collections.abc import Sequence
from itertools import takewhile

from kvpeer.replay.trace import Request

MAX_IMBALANCE = 1.25  # How far past the mean a node's share of the requests may run.
SLACK_REQUESTS = 8


def round_robin(requests: Sequence[Request], nodes: int) -> list[int]:
    return [number % nodes for number in range(len(requests))]


def affinity(requests: Sequence[Request], nodes: int) -> list[int]:
    """Keep a conversation on its node unless that is overloaded; otherwise take the least used.

    A request continues the latest one with which it shares its longest prefix, if that prefix is
    at least half of the earlier request. So a short system prompt does not draw everything to
    one node.
    """
    route: list[int] = []
    served = [0] * nodes
    latest_with: dict[bytes, int] = {}
    for number, request in enumerate(requests):
        node = served.index(min(served))
        if shared := list(takewhile(latest_with.__contains__, request)):
            earlier = latest_with[shared[-1]]
            has_room = served[route[earlier]] < MAX_IMBALANCE * number / nodes + SLACK_REQUESTS
            if has_room and 2 * len(shared) >= len(requests[earlier]):
                node = route[earlier]
        route.append(node)
        served[node] += 1
        latest_with.update(dict.fromkeys(request, number))
    return route
