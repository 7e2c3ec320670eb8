"""One node's use of the fleet directory. It has no clock, thread or socket, so it simulates."""

from collections.abc import Sequence

from p2p.discovery.directory.database import Database
from p2p.discovery.directory.holders import HolderFinder
from p2p.discovery.directory.membership import Membership
from p2p.discovery.directory.publisher import HeldKeys, Publisher

MAX_CANDIDATES = 8  # Each costs a lookup and perhaps a session, and a prompt has few holders.
HEARTBEAT_S = 1.0  # Nine in a row may be lost before a lease lapses.
BATCH_EVERY_S = 0.05  # A block is listed before a conversation's next turn can arrive.


class Directory:
    """`tick` and `candidates` raise the database's errors; `known` is the answer to fall back on.

    One thread may call `candidates` while another calls the rest. They share the tuple of
    known peers, where a lost update is made good by the next heartbeat.
    """

    def __init__(self, database: Database, address: str, held_keys: HeldKeys | None) -> None:
        self._membership = Membership(database, address)
        self._publisher = Publisher(database, address, held_keys)
        self._holders = HolderFinder(database, address)
        self._heartbeat_at = float("-inf")

    def known(self) -> list[str]:
        return list(self._membership.known)

    def candidates(self, keys: Sequence[bytes], now: float) -> list[str]:
        self._membership.meet_newcomers(now)
        peers = self._holders.find(keys, now)
        # Asking the known peers too covers for entries that are late or lost. In a large fleet
        # with a sound directory they are too small a share to be worth the messages.
        if self._membership.knows_everyone or self._membership.doubts_database(now):
            peers += [peer for peer in self.known() if peer not in peers]
        return peers[:MAX_CANDIDATES]

    def note(self, keys: Sequence[bytes], held: bool, now: float) -> None:
        """This node has stored these keys, or evicted them."""
        self._publisher.note(keys, held, now)

    def tick(self, now: float) -> float:
        """Do the upkeep that is due, and say when more will be. A `note` makes it due sooner."""
        if now >= self._heartbeat_at:
            if self._membership.heartbeat(now):
                self._publisher.refill(now)
            self._heartbeat_at = now + HEARTBEAT_S
        self._publisher.send_batch(now)
        return now + BATCH_EVERY_S if self._publisher.backlog else self._heartbeat_at

    def leave(self) -> None:
        self._membership.leave()
