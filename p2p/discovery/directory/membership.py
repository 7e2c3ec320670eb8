"""A node's own lease, and the few peers that it keeps track of however large the fleet is."""

from collections.abc import Iterable

from p2p.discovery.directory.database import LEASE_S, Database, is_address

MAX_KNOWN = 8  # As many as one request may ask, since it falls back on them.


class Membership:
    def __init__(self, database: Database, address: str) -> None:
        self.known: tuple[str, ...] = ()  # Replaced whole, so that any thread may read it.
        self._database = database
        self._address = address
        self._joined = False
        self._doubted_until = float("-inf")

    @property
    def knows_everyone(self) -> bool:
        return len(self.known) < MAX_KNOWN

    def doubts_database(self, now: float) -> bool:
        """Whether the database lost its contents so lately that others may not have refilled it."""
        return now < self._doubted_until

    def heartbeat(self, now: float) -> bool:
        """Renew the lease and replace peers that have gone. True if the lease had been lost."""
        names = [*self.known, *self._strangers()]
        live = set(self._database.leased([name for name in names if is_address(name)]))
        # Renewing second proves that the database still had its contents when the leases were read.
        forgotten = not self._database.renew(self._address) and self._joined
        self._joined = True
        if forgotten:
            self._doubted_until = now + LEASE_S
        if self.doubts_database(now):
            live.update(self.known)
        if gone := [name for name in names if name not in live]:
            self._database.strike(gone)
        self._keep(name for name in names if name in live)
        return forgotten

    def meet_newcomers(self, now: float) -> None:
        """In a small fleet, learn of peers that have joined since the last heartbeat."""
        if names := [name for name in self._strangers() if is_address(name)]:
            self._keep([*self.known, *sorted(self._database.leased(names))])

    def leave(self) -> None:
        if self._joined:
            self._database.leave(self._address)

    def _strangers(self) -> list[str]:
        if not self.knows_everyone:
            return []  # No room. Keeping the same peers also keeps the same sessions.
        sample = self._database.sample(MAX_KNOWN + 1)
        return [name for name in sample if name != self._address and name not in self.known]

    def _keep(self, names: Iterable[str]) -> None:
        self.known = tuple(dict.fromkeys(names))[:MAX_KNOWN]
