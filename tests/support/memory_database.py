"""A directory's store in memory."""

import random
from collections.abc import Callable, Sequence

from p2p.discovery.directory.database import ENTRY_TTL_S, LEASE_S, MAX_HOLDERS, DatabaseError


class MemoryDatabase:
    """A store for simulation. It counts a command for each key or member that a call touches."""

    def __init__(self, clock: Callable[[], float], seed: int = 0) -> None:
        self.commands = 0
        self.down = False
        self._clock = clock
        self._random = random.Random(seed)
        self._roster: dict[str, None] = {}
        self._lease_ends_at: dict[str, float] = {}
        self._entry_ends_at: dict[bytes, dict[str, float]] = {}

    def flush(self) -> None:
        self._roster.clear()
        self._lease_ends_at.clear()
        self._entry_ends_at.clear()

    def renew(self, member: str) -> bool:
        was_held = member in self.leased([member])
        self._roster[member] = None
        self._lease_ends_at[member] = self._clock() + LEASE_S
        return was_held

    def leased(self, members: Sequence[str]) -> list[str]:
        self._count(len(members))
        now = self._clock()
        return [member for member in members if self._lease_ends_at.get(member, now) > now]

    def sample(self, count: int) -> list[str]:
        self._count(1)
        return self._random.sample(list(self._roster), min(count, len(self._roster)))

    def strike(self, members: Sequence[str]) -> None:
        self._count(1)
        for member in members:
            self._roster.pop(member, None)

    def leave(self, member: str) -> None:
        self.strike([member])
        self._lease_ends_at.pop(member, None)

    def publish(self, holder: str, stored: Sequence[bytes], evicted: Sequence[bytes]) -> None:
        self._count(len(stored) + len(evicted))
        for key in evicted:
            self._unlist(key, holder)
        for key in stored:
            self._unlist(key, holder)
            entry = self._entry_ends_at.setdefault(key, {})
            entry[holder] = self._clock() + ENTRY_TTL_S
            if len(entry) > MAX_HOLDERS:
                del entry[next(iter(entry))]

    def holders(self, keys: Sequence[bytes]) -> list[list[str]]:
        self._count(len(keys))
        now = self._clock()
        entries = (self._entry_ends_at.get(key, {}) for key in keys)
        return [[holder for holder, ends_at in entry.items() if ends_at > now] for entry in entries]

    def _unlist(self, key: bytes, holder: str) -> None:
        entry = self._entry_ends_at.get(key, {})
        if entry.pop(holder, None) is not None and not entry:
            del self._entry_ends_at[key]

    def _count(self, commands: int) -> None:
        if self.down:
            raise DatabaseError("the store is down")
        self.commands += commands
