"""Finds every table in a node by walking its objects, so that a new one cannot be overlooked."""

from collections import deque
from collections.abc import Iterator

from p2p.core.core import Core

_CONTAINERS = (dict, list, set, deque)
# Not tables: a node's own addresses, its counters, and the parts that it is given.
_SKIPPED = {"own_names", "context", "_context", "_pool", "_clock", "discovery", "_discovery"}
_SKIPPED |= {"layout", "policy", "driver", "reasons", "buckets", "_failures", "tally"}
# Its models stay for as long as they have engines or blocks.
_SKIPPED |= {"_by_prefix", "by_id", "by_size", "memory", "settings", "_threads"}
# An ordered link's place in its order lasts as long as the link, which outlives any session.
_SKIPPED |= {"_sent", "_received"}


def table_sizes(node: Core) -> dict[str, int]:
    """The length of each container that is not empty, by its path from the node."""
    return dict(_walk(node, "node", {id(node)}))


def _walk(part: object, path: str, seen: set[int]) -> Iterator[tuple[str, int]]:
    for name, value in getattr(part, "__dict__", {}).items():
        if name in _SKIPPED or id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, _CONTAINERS):
            if value:
                yield f"{path}.{name}", len(value)
        elif type(value).__module__.startswith(("p2p.", "tiering.")):
            yield from _walk(value, f"{path}.{name}", seen)
