"""The writer threads, and the queue that feeds them.

A CMA write is copied inside the call that posts it, so writes are posted on threads. Each thread
has an agent of its own, which is faster than sharing one and needs no lock around NIXL.
"""

import math
import threading
import time
from bisect import insort
from collections.abc import Callable, Collection
from concurrent.futures import Future
from dataclasses import dataclass, field
from operator import itemgetter

from transports.background import in_background
from transports.data import Completion, Endpoint, Outcome
from transports.log import logger
from transports.nixl.agent import Agent
from transports.nixl.job import WriteJob
from transports.nixl.sender import Sender

CLOSED = "the transport is closed"


@dataclass(slots=True)
class Orders:
    """What one writer is to do next."""

    fence: set[int] = field(default_factory=set)
    detach: set[Endpoint] = field(default_factory=set)
    job: WriteJob | None = None


class WorkQueue:
    """A job goes to the first writer that is free. Fences and detaches go to all of them.

    A small job overtakes a large one, but only until the large one has let its own size go by.
    """

    def __init__(self, num_writers: int) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._jobs: list[tuple[int, WriteJob]] = []  # Each is due at a count of blocks taken.
        self._blocks_taken = 0
        self._orders = [Orders() for _ in range(num_writers)]
        self._closed = False

    def put(self, job: WriteJob) -> None:
        with self._changed:
            if self._closed:
                raise RuntimeError(CLOSED)
            insort(self._jobs, (self._blocks_taken + len(job.sources), job), key=itemgetter(0))
            self._changed.notify()

    def detach(self, target: Endpoint) -> None:
        with self._changed:
            for orders in self._orders:
                orders.detach.add(target)
            self._changed.notify_all()

    def fence(self, write_ids: Collection[int]) -> list[WriteJob]:
        """Returns the jobs that no writer had taken yet."""
        fenced = set(write_ids)
        with self._changed:
            withdrawn = [job for _, job in self._jobs if job.id in fenced]
            self._jobs = [(due, job) for due, job in self._jobs if job.id not in fenced]
            for orders in self._orders:
                orders.fence |= fenced
            self._changed.notify_all()
        return withdrawn

    def close(self) -> list[WriteJob]:
        """Returns the jobs that no writer had taken yet."""
        with self._changed:
            self._closed = True
            withdrawn, self._jobs = [job for _, job in self._jobs], []
            self._changed.notify_all()
        return withdrawn

    def take(self, writer: int, wait_until: float) -> Orders | None:
        """Wait for orders, which are empty if the time comes first. None means stop."""
        with self._changed:
            orders = self._orders[writer]
            if not (self._jobs or orders.fence or orders.detach or self._closed):
                timeout_s = wait_until - time.monotonic()
                self._changed.wait(None if timeout_s == math.inf else timeout_s)
            if self._closed:
                return None
            # A queued job would attach its target again, so that target's detach waits.
            queued = {job.target.metadata for _, job in self._jobs} if orders.detach else ()
            later = {target for target in orders.detach if target.metadata in queued}
            self._orders[writer] = Orders(detach=later)
            orders.detach -= later
            if self._jobs:
                _, orders.job = self._jobs.pop(0)
                self._blocks_taken += len(orders.job.sources)
            return orders


class Writer(threading.Thread):
    def __init__(
        self,
        index: int,
        queue: WorkQueue,
        open_agent: Callable[[], Agent],
        report: Callable[[Completion], None],
    ) -> None:
        super().__init__(name=f"kvpeer-writer-{index}", daemon=True)
        self._index = index
        self._queue = queue
        self._open_agent = open_agent
        self._report = report
        self.senders: tuple[Sender, ...] = ()  # All but the last are retired.
        # It opens on another thread, since on RDMA it registers the whole pool.
        self._next_agent: Future[Agent] | None = None

    def open_sender(self) -> None:
        opening, self._next_agent = self._next_agent, None
        self.senders += (Sender(opening.result() if opening else self._open_agent(), self._report),)
        for sender in self.senders[:-1]:
            sender.retire()

    def run(self) -> None:
        while (orders := self._queue.take(self._index, self._next_poll_at())) is not None:
            try:
                self._follow(orders)
            except Exception as error:
                logger.exception("a NIXL writer failed, and starts again with a new agent")
                self._close(self.senders, f"the writer failed: {error!r}")
            if self._next_agent is None and all(sender.is_worn for sender in self.senders):
                self._next_agent = in_background(self._open_agent)
        self.close()

    def close(self) -> None:
        self._close(self.senders, CLOSED)
        opening, self._next_agent = self._next_agent, None
        if opening and not opening.exception():
            opening.result().close()

    def _next_poll_at(self) -> float:
        return min((sender.next_poll_at for sender in self.senders), default=math.inf)

    def _follow(self, orders: Orders) -> None:
        try:
            for sender in self.senders:
                if orders.fence:
                    sender.fence(orders.fence)
                for target in orders.detach:
                    sender.detach(target)
        finally:
            if orders.job is not None:
                self._send(orders.job)  # Whatever else fails, a job must get its ending.
        now = time.monotonic()
        for sender in self.senders:
            sender.poll(now)
        if finished := [sender for sender in self.senders if sender.is_finished(now)]:
            self._close(finished, "its agent was destroyed to end a write")

    def _send(self, job: WriteJob) -> None:
        opening = self._next_agent
        is_ready = opening is not None and opening.done() and not opening.exception()
        if is_ready or not (self.senders and self.senders[-1].accepts(job)):
            if opening is None or (opening.done() and not is_ready):
                self._next_agent = in_background(self._open_agent)
            if not (is_ready or job.may_wait):
                self._report(Completion(job.id, Outcome.REFUSED, "an agent is being replaced"))
                return
            try:
                self.open_sender()
            except Exception as error:
                self._report(Completion(job.id, Outcome.REFUSED, f"no sending agent: {error}"))
                return
        self.senders[-1].send(job)

    def _close(self, senders: Collection[Sender], reason: str) -> None:
        for sender in senders:
            sender.close(reason)
        self.senders = tuple(sender for sender in self.senders if sender not in senders)
