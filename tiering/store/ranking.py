"""The order in which blocks are worth keeping: the reverse of that in which they are evicted."""

import time
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter

import numpy as np
from msgspec.structs import replace

from p2p.interface import Entry, Evict
from tiering.store.slots import model_of


def ranked(
    entries: Iterable[Entry], value_of: Callable[[Entry], int] = attrgetter("used_at")
) -> list[Entry]:
    """The most valuable first, and heads before tails. A head is as good as its best tail.

    Of two entries for one key, the later gives its parent if it knows one.
    """
    unlisted: dict[bytes, Entry] = {}
    for entry in entries:
        if twin := unlisted.get(entry.key):
            entry = _as_good_as(twin, entry, twin.parent if entry.parent is None else entry.parent)
        unlisted[entry.key] = entry
    distinct = list(unlisted.values())
    values = np.fromiter(map(value_of, distinct), np.int64, len(distinct))
    times = np.fromiter((entry.used_at for entry in distinct), np.int64, len(distinct))
    listed: list[Entry] = []
    for index in np.lexsort((-times, -values)):  # Unlike `sorted`, it lets the node's threads run.
        tail, chain = distinct[index], []
        key: bytes | None = tail.key
        while key is not None and (head := unlisted.pop(key, None)):
            chain.append(tail := _as_good_as(tail, head, key := head.parent, int(values[index])))
        listed += reversed(chain)
    return listed


def _as_good_as(other: Entry, entry: Entry, parent: bytes | None, value: int = 0) -> Entry:
    used_at, uses = max(entry.used_at, other.used_at), max(entry.uses, other.uses)
    return Entry(entry.key, parent, used_at, uses, entry.computed_at, entry.tenant, value)


def with_all_that_extends(keys: Iterable[bytes], listed: Iterable[Entry]) -> list[bytes]:
    """Those of a ranked list that are among `keys`, or come after one of them in a prompt."""
    chosen, found = set(keys), []
    for entry in listed:
        if entry.key in chosen or entry.parent in chosen:
            chosen.add(entry.key)
            found.append(entry.key)
    return found


def of_models(ids: Sequence[bytes], entries: Iterable[Entry]) -> list[Entry]:
    """With no ids, it is every model."""
    wanted = set(ids)
    return [entry for entry in entries if not wanted or model_of(entry.key) in wanted]


def by_model(entries: Iterable[Entry]) -> dict[bytes, list[Entry]]:
    groups: dict[bytes, list[Entry]] = {}
    for entry in entries:
        groups.setdefault(model_of(entry.key), []).append(entry)
    return groups


def rekeyed(entry: Entry, change: Callable[[bytes], bytes]) -> Entry:
    parent = None if entry.parent is None else change(entry.parent)
    return replace(entry, key=change(entry.key), parent=parent)


def chosen_by(request: Evict, entries: Iterable[Entry]) -> list[bytes]:
    """Heads come before their tails."""
    listed = ranked(of_models(request.models, entries))
    if request.everything:
        return [entry.key for entry in listed]
    age_s, tenant = request.unused_for_s, request.tenant or None
    before = 0 if age_s is None else (time.time() - age_s) * 1e6
    named = [entry.key for entry in listed if entry.used_at < before or entry.tenant == tenant]
    return with_all_that_extends([*request.keys, *named], listed)
