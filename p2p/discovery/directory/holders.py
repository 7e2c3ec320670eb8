"""Finds the holders of a prompt's keys with a bounded number of commands, however long it is.

A node that holds two keys of a prompt nearly always holds those between. So the search probes a
few evenly spaced keys, and looks closer only where every holder of one probe lacks the next:
that is where the prefix ends, or where other peers take it over. Holders without a
lease are dropped. The answer is the fewest that cover the prompt, and three spares. That takes at
most 96 commands, in a fleet of any size.

A hot key's load moves on, since a node that fetches it pushes the oldest of its 8 holders out, and
each node ranks equal holders in its own order. A full entry is reused for a second, so a system
prompt costs its shard at most one read a second from each node.
"""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise

from xxhash import xxh3_64_intdigest

from p2p.discovery.directory.database import MAX_HOLDERS, Database, is_address

PASSES = 4  # Each narrows a gap 15-fold, so four find the exact end of a 50,000-key prefix.
PROBES_PER_PASS = 16  # One round trip, which costs little more than a single command.
LEASES_PER_PASS = 8  # As many as an answer may name.
SPARE_HOLDERS = 3  # Beyond those needed to cover the prompt: to share the load, and to fail over.
HOT_KEY_TTL_S = 1.0  # No staler than the known peers, which follow the heartbeat.
MAX_HOT_KEYS = 1024  # The probes of 64 popular prompts, in under 1 MiB.

Probes = dict[int, set[str]]  # Holders by position in the prompt.


class HolderFinder:
    def __init__(self, database: Database, address: str) -> None:
        self._database = database
        self._address = address
        self._hot: OrderedDict[bytes, tuple[float, list[str]]] = OrderedDict()

    def find(self, keys: Sequence[bytes], now: float) -> list[str]:
        """Peers with a lease that are listed for these keys, best first."""
        probes: Probes = {}
        live: set[str] = set()
        dead: set[str] = set()
        positions: Sequence[int] = range(len(keys))
        for _ in range(PASSES):
            if not (chosen := _evenly_spaced(positions, PROBES_PER_PASS)):
                break
            listed = self._listed([keys[position] for position in chosen], now)
            probes.update(zip(chosen, map(set, listed), strict=True))
            ranked = self._rank(_without(probes, dead), spares=LEASES_PER_PASS)
            if unchecked := [name for name in ranked[:LEASES_PER_PASS] if name not in live]:
                live.update(self._database.leased(unchecked))
                dead |= set(unchecked) - live
            positions = _unexplained(_without(probes, dead))
        return self._rank({at: names & live for at, names in probes.items()}, SPARE_HOLDERS)

    def _listed(self, keys: list[bytes], now: float) -> list[list[str]]:
        """Read entries. Full ones are kept a moment, to spare the shard with a system prompt."""
        while self._hot and next(iter(self._hot.values()))[0] <= now:
            self._hot.popitem(last=False)
        entries = {key: self._hot[key][1] for key in keys if key in self._hot}
        if cold := [key for key in keys if key not in entries]:
            for key, names in zip(cold, self._database.holders(cold), strict=True):
                entries[key] = names
                if len(names) >= MAX_HOLDERS and len(self._hot) < MAX_HOT_KEYS:
                    self._hot[key] = (now + HOT_KEY_TTL_S, names)
        peers = set(filter(is_address, set().union(*entries.values()))) - {self._address}
        return [[name for name in entries[key] if name in peers] for key in keys]

    def _rank(self, probes: Probes, spares: int) -> list[str]:
        """The fewest holders that cover the probes, in prompt order, then the best of the rest."""
        rows = [probes[position] for position in sorted(probes)]
        # Each node breaks ties its own way: that spreads a hot key, yet reuses the node's sessions.
        names = sorted(set().union(*rows), key=self._tie_break)
        cover: list[str] = []
        for start, row in enumerate(rows):
            if row and row.isdisjoint(cover):
                runs = {name: _run_length(name, rows[start:]) for name in names if name in row}
                cover.append(max(runs, key=runs.__getitem__))
        rest = [name for name in names if name not in cover]
        rest.sort(key=lambda name: -sum(name in row for row in rows))
        return cover + rest[:spares]

    def _tie_break(self, name: str) -> int:
        return xxh3_64_intdigest(f"{self._address} {name}".encode())


def _evenly_spaced(positions: Sequence[int], count: int) -> list[int]:
    if len(positions) <= count:
        return list(positions)
    return [positions[step * (len(positions) - 1) // (count - 1)] for step in range(count)]


def _unexplained(probes: Probes) -> list[int]:
    """The positions after each probe whose holders all lack the next one."""
    return [
        position
        for left, right in pairwise(sorted(probes))
        if probes[left] and probes[left].isdisjoint(probes[right])
        for position in range(left + 1, right)
    ]


def _without(probes: Probes, names: set[str]) -> Probes:
    return {position: holders - names for position, holders in probes.items()}


def _run_length(name: str, rows: list[set[str]]) -> int:
    return next((count for count, row in enumerate(rows) if name not in row), len(rows))
