"""Tells the database what this node holds, a bounded batch at a time.

Changes go first. Behind them a *sweep* lists every held key again, which renews entries before
they expire and repairs whatever was lost on the way.

A batch goes every 50 ms, which keeps up with a few thousand changes a second. Past `MAX_CHANGES`,
stores wait for a sweep and evictions are left to expire. vLLM reports no evictions, so there a
sweep lists the last `MAX_RECENT_KEYS` that were stored within the hour.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import islice

from p2p.discovery.directory.database import ENTRY_TTL_S, Database

HeldKeys = Callable[[], Sequence[bytes]]

SWEEP_EVERY_S = ENTRY_TTL_S / 3  # An entry outlives one sweep that is lost and one that is late.
CHANGES_PER_BATCH = 512  # Tens of milliseconds of Python, so that no heartbeat waits long.
SWEPT_PER_BATCH = 128  # Fewer, since after a flush the whole fleet sweeps at once.
MAX_CHANGES = 1 << 16  # About ten seconds of batches. A longer backlog is left to a sweep.
MAX_RECENT_KEYS = 1 << 18  # A 512 GiB pool of 2 MiB blocks, remembered in tens of MiB.


class RecentKeys:
    """Stands in for a pool that cannot be listed: what was stored lately is probably still held."""

    def __init__(self) -> None:
        self._stored_at: OrderedDict[bytes, float] = OrderedDict()

    def note(self, keys: Sequence[bytes], held: bool, now: float) -> None:
        for key in keys:
            self._stored_at.pop(key, None)
            if held:
                self._stored_at[key] = now
            if len(self._stored_at) > MAX_RECENT_KEYS:
                self._stored_at.popitem(last=False)

    def probably_held(self, now: float) -> list[bytes]:
        while self._stored_at and next(iter(self._stored_at.values())) < now - ENTRY_TTL_S:
            self._stored_at.popitem(last=False)
        return list(reversed(self._stored_at))


class Publisher:
    def __init__(self, database: Database, address: str, held_keys: HeldKeys | None) -> None:
        self._database = database
        self._address = address
        self._held_keys = held_keys
        self._recent = RecentKeys()
        self._changes: OrderedDict[bytes, bool] = OrderedDict()  # True for held.
        self._unswept: OrderedDict[bytes, None] = OrderedDict()
        self._sweep_at = float("-inf")

    @property
    def backlog(self) -> int:
        return len(self._changes) + len(self._unswept)

    def note(self, keys: Sequence[bytes], held: bool, now: float) -> None:
        if self._held_keys is None:
            self._recent.note(keys, held, now)
        for key in keys:
            self._unswept.pop(key, None)
            if key in self._changes or len(self._changes) < MAX_CHANGES:
                self._changes[key] = held
            elif held:
                self._sweep_at = now  # No room, so leave it to a sweep.

    def refill(self, now: float) -> None:
        """The database has lost everything, even the part of a sweep that was done."""
        self._unswept.clear()
        self._sweep_at = now

    def send_batch(self, now: float) -> None:
        """On a `DatabaseError` nothing is crossed off, so the next call sends the batch again."""
        if now >= self._sweep_at and not self._unswept:
            self._start_sweep(now)
        changes = dict(islice(self._changes.items(), CHANGES_PER_BATCH))
        swept = list(islice(self._unswept, SWEPT_PER_BATCH))
        if not changes and not swept:
            return
        stored = [key for key, held in changes.items() if held]
        evicted = [key for key, held in changes.items() if not held]
        self._database.publish(self._address, stored + swept, evicted)
        for key in changes:
            del self._changes[key]
        for key in swept:
            del self._unswept[key]

    def _start_sweep(self, now: float) -> None:
        held = self._held_keys() if self._held_keys else self._recent.probably_held(now)
        self._unswept = OrderedDict.fromkeys(key for key in held if key not in self._changes)
        self._sweep_at = now + SWEEP_EVERY_S
