"""What this node believes about each peer that it has asked. Nothing else keeps such beliefs."""

import math
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

from p2p.core.clock import Clock
from p2p.core.reasons import Reason
from transports.log import logger, printable

# Eight times the default `max_peers`, so that a peer's record outlasts its session.
MAX_NAMES = 1024

# A peer that is being skipped gets one real pull after this long, doubling while it still loses.
FIRST_RETRY_S = 2.0
LAST_RETRY_S = 30.0

# One failure may be bad luck. These come from a peer that answers, so each costs a wait.
FAILURES_BEFORE_SKIPPING = 2
_PEERS_FAULT = (Reason.STALLED, Reason.TRANSFER_FAILED, Reason.CORRUPT)


class Trouble(Enum):
    SILENT = auto()  # It stalled. Until it is heard from, nobody waits long for it.
    DOWN = auto()  # Its connection was refused or broke. Asking again costs no waiting.


@dataclass(eq=False)
class Peer:
    address: str
    trouble: Trouble | None = None
    troubled_at: float = -math.inf
    latency_s: float | None = None  # From asking to the first slice.
    bytes_per_s: float | None = None  # From then on.
    is_warm: bool = False  # The first fetch pays for connecting, so its latency says nothing.
    hints_hold: bool = False  # It had nearly all of the last prompt that it was named for.
    lacks: str = ""  # How its nearest model differs from the last one that it was found to lack.
    failures: int = 0
    failed_at: float = -math.inf
    retry_at: float | None = None  # Set while it is being skipped.
    retry_after_s: float = FIRST_RETRY_S

    @property
    def is_failing(self) -> bool:
        return self.failures >= FAILURES_BEFORE_SKIPPING

    def is_skipped(self, would_lose: bool, now: float) -> bool:
        """Even a losing peer is tried now and then. The try is spent only when a fetch begins."""
        if not would_lose:
            self.retry_at, self.retry_after_s = None, FIRST_RETRY_S
        elif self.retry_at is None:
            self.retry_at = now + self.retry_after_s
        return self.retry_at is not None and now < self.retry_at


class Health:
    """A peer is a node and not a spelling, so all of its names lead to one record."""

    def __init__(self, clock: Clock, forgive_after_s: float) -> None:
        self._clock = clock
        self._forgive_after_s = forgive_after_s
        self._by_name: OrderedDict[str, Peer] = OrderedDict()

    def all(self) -> list[Peer]:
        return list(dict.fromkeys(self._by_name.values()))

    def get(self, name: str) -> Peer | None:
        """The one method that any thread may call."""
        return self._by_name.get(name)

    def of(self, name: str) -> Peer:
        peer = self._by_name.get(name) or Peer(name)
        self._remember(name, peer)
        return peer

    def merge(self, address: str, names: Iterable[str]) -> None:
        """These are all names of the node that is dialled at `address`."""
        peer = self.of(address)
        peer.address = address
        for name in sorted(names):
            self._remember(name, peer)

    def mark(self, name: str, trouble: Trouble) -> None:
        peer = self.of(name)
        if peer.trouble is not trouble:
            logger.info("the peer %s is %s", printable(name), trouble.name.lower())
        peer.trouble, peer.troubled_at = trouble, self._clock.now

    def is_silent(self, name: str) -> bool:
        peer = self._by_name.get(name)
        if peer is None or peer.trouble is not Trouble.SILENT:
            return False
        return self._clock.now < peer.troubled_at + self._forgive_after_s

    def _remember(self, name: str, peer: Peer) -> None:
        self._by_name[name] = peer
        self._by_name.move_to_end(name)
        if len(self._by_name) > MAX_NAMES:
            self._by_name.popitem(last=False)


class Meter:
    """Times one pull's fetch from one peer, for that peer's record."""

    def __init__(self, clock: Clock, peer: Peer) -> None:
        self._clock, self._peer = clock, peer
        self._started_at = self._moved_at = clock.now
        self._first_at: float | None = None
        self._later_bytes = 0
        self._was_warm = peer.is_warm
        if peer.retry_at is not None and clock.now >= peer.retry_at:
            peer.retry_after_s = min(2 * peer.retry_after_s, LAST_RETRY_S)
            peer.retry_at = clock.now + peer.retry_after_s

    def arrived(self, num_bytes: int) -> None:
        self._moved_at = self._clock.now
        if self._first_at is None:
            self._first_at = self._moved_at
        else:
            self._later_bytes += num_bytes

    def ended(self, reason: Reason) -> None:
        peer, now = self._peer, self._clock.now
        if reason in (Reason.COMPLETE, Reason.MISS):
            peer.failures = 0
        elif reason in _PEERS_FAULT and peer.trouble is None:
            peer.failures += self._started_at >= peer.failed_at  # One incident counts once.
            peer.failed_at, peer.retry_at = now, now + peer.retry_after_s
        if reason is Reason.TOO_SLOW and not self._was_warm:
            peer.is_warm = True  # It lost while its connections opened, which the next will not do.
        elif self._first_at is not None:
            if self._was_warm:
                peer.latency_s = blend(peer.latency_s, self._first_at - self._started_at)
            peer.is_warm = True
            if self._moved_at > self._first_at:
                rate = self._later_bytes / (self._moved_at - self._first_at)
                peer.bytes_per_s = blend(peer.bytes_per_s, rate)
        elif reason is Reason.TOO_SLOW:
            peer.latency_s = now - self._started_at


def blend(old: float | None, new: float) -> float:
    """Average out noise, but believe a large change at once."""
    return (old + new) / 2 if old and old / 2 < new < old * 2 else new
