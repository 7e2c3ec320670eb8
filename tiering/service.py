"""A running node, as every host has it: a driver, a way to find peers, and the load engine."""

import math
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from p2p import Status
from p2p.interface import Discovery, Driver, PeerStatus, PoolStatus, Promise, Trouble
from tiering.loading.loader import Loader
from tiering.loading.sources import DISK, Sources

T = TypeVar("T")

# A reset takes a grace and a fence. It can outlast this only if the transport is broken.
RESET_TIMEOUT_S = 10.0
# A peer that is not a member may have left for good, so it is shown as down only for a while.
STRANGER_DOWN_S = 60.0
# Reporting dials the members that have no session, at most this often, so that reports are true.
ROLL_CALL_S = 5.0


class Service:
    def __init__(self, driver: Driver, discovery: Discovery) -> None:
        self.driver, self.node, self.context = driver, driver.node, driver.node.context
        self.discovery = discovery
        self.sources = Sources(driver, discovery)
        self.policy = self.sources.policy
        self.loader = Loader(self.sources, self.node.release)
        self._closing = threading.Lock()  # Taken once, and never given back.
        self._roll_call_at = -math.inf
        self.is_evacuating = False

    # From any thread

    def ask(self, question: Callable[[], T]) -> Promise[Callable[[], T]]:
        """Read the driver's state. Calling the promised value gives the answer, or its error."""
        promise: Promise[Callable[[], T]] = Promise()

        def answer() -> None:
            try:
                promise.keep(partial(lambda value: value, question()))
            except Exception as error:
                promise.keep(partial(_raise, error))

        if self.driver.is_current_thread:
            answer()
        else:
            self.driver.call(answer)
        return promise

    def reset(self, then: Callable[[], None] = lambda: None) -> Promise[None]:
        """End every load and offer. `then` runs once no peer can read or write any slot."""
        done: Promise[None] = Promise()

        def finish() -> None:
            self.loader.cancel_all()  # A load begun meanwhile has counted blocks that may now go.
            then()
            done.keep(None)

        self.driver.call(self.loader.cancel_all, partial(self.node.reset, finish))
        return done

    def close(self) -> None:
        """End everything, so that peers hear of it, and then stop."""
        if self._closing.acquire(blocking=False):
            try:
                with suppress(TimeoutError):
                    self.reset().wait(RESET_TIMEOUT_S)
            finally:
                self.discovery.close()
                self.driver.close()

    # On the driver's thread

    def status(self, pinned: int, stored: int | None, tables: dict[str, int]) -> Status:
        """The arguments are the pool owner's own figures."""
        context, window, loader = self.context, self.context.endpoint, self.loader
        quarantined = self.node.quarantined_slots
        windows = self.driver.transport.windows_left
        return Status(
            address=context.address,
            pool=PoolStatus(
                window.num_blocks, window.block_len, pinned, quarantined, stored, windows
            ),
            peers=self._peers(),
            tables=self.node.tables() | tables,
            queued_bytes=self.node.queued_bytes,
            counts={**context.counts, **self.driver.link.admission.counts},
            loads=dict(loader.reasons),
            load_seconds_buckets=list(loader.buckets),
            load_seconds_total=loader.total_s,
            failures=loader.failures(),
            prefill_tokens_per_s=self.policy.prefill_tokens_per_s,
            gain=loader.tally.gain(),
            evacuating=self.is_evacuating,
        )

    def _peers(self) -> list[PeerStatus]:
        health, now = self.context.health, self.driver.now()
        names = [name for name in self.discovery.members() if not self.node.is_self(name)]
        members = set(map(health.of, names))
        rows = {p.address: PeerStatus(p.address, "closed") for p in health.all()}
        rows = {name: row for name, row in rows.items() if not self.node.is_self(name)}
        rows.pop(DISK, None)
        for session in self.node.sessions.all():
            name, state = session.address, session.state.name.lower()
            detail = session.failure.detail if session.failure else ""
            rows[name] = PeerStatus(name, state, session.is_stock, detail=detail)
        for name, row in rows.items():
            if peer := health.get(name):
                row.latency_s, row.bytes_per_s = peer.latency_s, peer.bytes_per_s
                if peer.trouble and (peer in members or now < peer.troubled_at + STRANGER_DOWN_S):
                    row.state = "silent" if peer.trouble is Trouble.SILENT else "down"
                elif peer.is_failing:
                    row.state = "failing"
        if names and now >= self._roll_call_at:
            self._roll_call_at = now + ROLL_CALL_S
            self.driver.call(*(partial(self.node.greet, name) for name in names))
        return list(rows.values())


def _raise(error: Exception) -> T:  # type: ignore[type-var]
    raise error
