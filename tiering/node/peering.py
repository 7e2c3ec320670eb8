"""A node's side that faces its peers: the port, the driver, discovery and the running loads.

A `Node` has one over its own memory, and vLLM's `PeerTier` has one over vLLM's.
"""

import math
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import TypeVar

from p2p import Settings, Status
from p2p.interface import (
    KeySpace,
    PeerStatus,
    PoolStatus,
    Promise,
    Trouble,
    installed_version,
    printable,
)
from tiering.loading.loader import Loader
from tiering.loading.sources import DISK, LocalSource, Sources
from tiering.node.parts import Parts

T = TypeVar("T")

# A reset takes a grace and a fence. It can outlast this only if the transport is broken.
RESET_TIMEOUT_S = 10.0
# A peer that is not a member may have left for good, so it is shown as down only for a while.
STRANGER_DOWN_S = 60.0
# Reporting dials the members that have no session, at most this often, so that reports are true.
ROLL_CALL_S = 5.0


class Peering:
    def __init__(
        self,
        parts: Parts,
        settings: Settings,
        memory: memoryview,
        block_bytes: int,
        held_keys: Callable[[], list[bytes]] | None,
    ) -> None:
        """It listens at once, and answers when its owner starts the driver."""
        with ExitStack() as on_error:
            link = parts.link(settings)
            on_error.callback(link.close)
            self.discovery = parts.discovery(
                settings.peers, address=link.address, held_keys=held_keys
            )
            on_error.callback(self.discovery.close)
            link.admission.follow(self.discovery)
            transport = parts.transport(memory, block_bytes, settings)
            on_error.callback(transport.close)
            self.driver = parts.driver(link, transport, memory, settings)
            on_error.pop_all()
        self.core, self.context = self.driver.core, self.driver.core.context
        self.loader = Loader(self.core)
        self.is_evacuating = self.is_closed = False
        self._closing = threading.Lock()
        self._version = installed_version()  # It reads files, so not on the driver's thread.
        self._roll_call_at = -math.inf

    # From any thread

    def sources_for(self, space: KeySpace, disk: LocalSource | None) -> Sources:
        return Sources(self.driver, self.discovery, space, disk, self.loader.tally)

    def begin(self, *actions: Callable[[], object]) -> None:
        """For work that someone will wait on, and that a closed node would never do."""
        with self._closing:
            if self.is_closed:
                raise ValueError("this tier is closed")
            self.driver.call(*actions)

    def ask(self, question: Callable[[], T], timeout_s: float | None = None) -> T:
        """Read the driver's state."""
        if self.driver.is_current_thread:
            return question()
        outcome: Promise[tuple[T] | Exception] = Promise()

        def answer() -> None:
            try:
                outcome.set((question(),))
            except Exception as error:
                outcome.set(error)

        self.begin(answer)
        if isinstance(answered := outcome.wait(timeout_s), Exception):
            raise answered
        return answered[0]

    def reset(self, then: Callable[[], None] = lambda: None) -> Promise[None]:
        """End every load and offer. `then` runs once no peer can read or write any slot."""
        done: Promise[None] = Promise()

        def finish() -> None:
            self.loader.cancel_all()  # A load begun meanwhile has counted blocks that may now go.
            then()
            done.set(None)

        self.driver.call(self.loader.cancel_all, partial(self.core.reset, finish))
        return done

    def close(self) -> bool:
        """End everything, so that peers hear of it, and then stop. False if another call has."""
        with self._closing:
            if self.is_closed:
                return False
            self.is_closed = True
        try:
            with suppress(TimeoutError):
                if self.driver.has_started:  # Otherwise nobody would do it.
                    self.reset().wait(RESET_TIMEOUT_S)
        finally:
            self.discovery.close()
            self.driver.close()
        return True

    # On the driver's thread

    def status(self, pool: PoolStatus, tables: dict[str, int]) -> Status:
        """The arguments are the pool owner's own figures."""
        context, loader = self.context, self.loader
        pool.quarantined = self.core.quarantined_slots
        pool.windows_left = self.driver.transport.windows_left
        return Status(
            address=context.address,
            pool=pool,
            peers=self._peers(),
            tables=self.core.tables() | tables,
            queued_bytes=self.core.queued_bytes,
            counts={**context.counts, **self.driver.link.admission.counts},
            loads=dict(loader.reasons),
            load_seconds_buckets=list(loader.buckets),
            load_seconds_total=loader.total_s,
            failures=loader.failures(),
            gain=loader.tally.gain(),
            evacuating=self.is_evacuating,
            version=self._version,
        )

    def _peers(self) -> list[PeerStatus]:
        health, now = self.context.health, self.driver.now()
        names = [name for name in self.discovery.members() if not self.core.is_self(name)]
        members = set(map(health.of, names))
        rows = {p.address: PeerStatus(p.address, "closed") for p in health.all()}
        rows = {name: row for name, row in rows.items() if not self.core.is_self(name)}
        rows.pop(DISK, None)
        # A peer has a session for each model, and the best of them says how it is.
        for session in sorted(
            self.core.sessions.all(), key=lambda each: each.state.name == "READY"
        ):
            name, state = session.address, session.state.name.lower()
            state = "ready" if state == "refused" else state  # It answered, so it is healthy.
            rows[name] = PeerStatus(name, state, session.is_stock)
        for session in sorted(self.core.sessions.all(), key=lambda each: each.used_at):
            if path := session.path:
                row = rows[session.address]
                row.path, row.path_reason = path.name, printable(path.why)
        for name, row in rows.items():
            if peer := health.get(name):
                row.latency_s, row.bytes_per_s = peer.latency_s, peer.bytes_per_s
                row.detail = peer.lacks
                row.state = "ready" if peer.lacks and row.state == "closed" else row.state
                if peer.trouble and (peer in members or now < peer.troubled_at + STRANGER_DOWN_S):
                    row.state = "silent" if peer.trouble is Trouble.SILENT else "down"
                elif peer.is_failing:
                    row.state = "failing"
        if names and now >= self._roll_call_at:
            self._roll_call_at = now + ROLL_CALL_S
            self.driver.call(*(partial(self.core.greet, name) for name in names))
        return list(rows.values())
