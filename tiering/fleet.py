"""What every pool's owner needs in order to load: the node, who to ask, and what has happened."""

import threading
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable
from functools import partial

from p2p.core.reasons import Reason
from p2p.core.status import LOAD_SECONDS_BOUNDS, Failure, PeerStatus, PoolStatus, Status
from p2p.discovery import Discovery
from p2p.discovery.contract import Selective
from p2p.driver import Driver
from tiering.policy import FAILURES_BEFORE_SKIPPING, Meter, Policy

# A reset takes a grace and a fence. It can outlast this only if the transport is broken.
RESET_TIMEOUT_S = 10.0

FAILURES_KEPT = 16
_ROUTINE = (Reason.COMPLETE, Reason.MISS, Reason.CANCELLED)


class Fleet:
    """Lives on the driver's thread, but for `close`."""

    def __init__(
        self, driver: Driver, discovery: Discovery, tokens_per_block: float | None
    ) -> None:
        self.driver, self.node, self.context = driver, driver.node, driver.node.context
        self.discovery = discovery
        self.policy = Policy(self.context, tokens_per_block)
        self.on_load: Callable[[float], None] = lambda seconds: None
        self._closing = threading.Lock()  # Taken once, and never given back.
        self._loads: Counter[str] = Counter()
        self._buckets = [0] * (len(LOAD_SECONDS_BOUNDS) + 1)
        self._total_s = 0.0
        self._failures: deque[tuple[float, Reason, str]] = deque(maxlen=FAILURES_KEPT)

    def close(self, reset: Callable[[Callable[[], None]], None]) -> None:
        """End everything with the owner's `reset`, so that peers hear of it, and then stop."""
        if self._closing.acquire(blocking=False):
            done = threading.Event()
            self.driver.call(partial(reset, done.set))
            done.wait(RESET_TIMEOUT_S)
            self.discovery.close()
            self.driver.close()

    def meter(self, peer: str) -> Meter:
        return Meter(self.context, self.policy, peer, partial(self.node.sessions.is_silent, peer))

    def record_load(self, reason: Reason, detail: str, seconds: float) -> None:
        self.on_load(seconds)
        self._loads[reason.value] += 1
        self._buckets[bisect_left(LOAD_SECONDS_BOUNDS, seconds)] += 1
        self._total_s += seconds
        if reason not in _ROUTINE:
            self._failures.append((self.context.now, reason, detail))
            self.context.warn(f"a load ended with {reason}", detail)

    def status(self, pinned: int, stored: int | None, tables: dict[str, int]) -> Status:
        """The arguments are the owner's own figures."""
        context, window = self.context, self.context.endpoint
        quarantined = self.node.client.quarantined_slots()
        return Status(
            address=context.address,
            pool=PoolStatus(window.num_blocks, window.block_len, pinned, quarantined, stored),
            peers=self._peers(),
            tables=self.node.tables() | tables,
            queued_bytes=self.node.server.queued_bytes(),
            counts=dict(context.counts),
            loads=dict(self._loads),
            load_seconds_buckets=list(self._buckets),
            load_seconds_total=self._total_s,
            failures=[
                Failure(context.now - at, why.value, detail) for at, why, detail in self._failures
            ],
            prefill_tokens_per_s=self.policy.prefill_tokens_per_s,
        )

    def _peers(self) -> list[PeerStatus]:
        sessions = self.node.sessions
        peers = {name: PeerStatus(name, "closed") for name in self.policy.peers}
        if isinstance(self.discovery, Selective):
            for name, detail in self.discovery.refusals().items():
                peers[name] = PeerStatus(name, "refused", detail=detail)
        for session in sessions.all():
            state, detail = (
                session.state.name.lower(),
                session.failure[1] if session.failure else "",
            )
            peers[session.address] = PeerStatus(
                session.address, state, session.is_stock, detail=detail
            )
        for name, peer in peers.items():
            if record := self.policy.peers.get(name):
                peer.latency_s, peer.bytes_per_s = record.latency_s, record.bytes_per_s
                if record.failures >= FAILURES_BEFORE_SKIPPING:
                    peer.state = "failing"
            if sessions.is_silent(name):
                peer.state = "silent"
        return list(peers.values())
