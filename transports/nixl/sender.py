"""One sending agent and the writes posted on it. It belongs to one writer thread.

NIXL cannot cancel a write, so a write that must end takes its agent with it. The sender is first
*retired*: it gets no new writes, and the others on it have a moment to finish. Then it is closed.
An agent that a failure may have left in a bad state is retired in the same way.
"""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from transports.data import Completion, Endpoint, Outcome
from transports.descriptors import TO_ATTACH, shortage
from transports.log import logger
from transports.nixl.agent import Agent, Disconnected, Handle, NixlError
from transports.nixl.job import WriteJob

FENCE_GRACE_S = 1.0

# A failed attach can make an agent refuse that name for good, so the name's next write needs a new
# agent. Writes that follow at once do not get one each, or a dead target would delay the others.
_SAME_AGENT_RETRY_S = 0.5
_MAX_FAILED_ATTACHES = 16  # Each can leak a socket until the agent is destroyed.
_MAX_DETACHES = 16  # UCX keeps each one's sockets and shared memory until then too.

# NIXL has no completion event. Polling after an eighth of the time that a target has been quiet
# notices a quick write quickly, and spends little on a stuck one.
_POLL_FRACTION = 1 / 8
_MIN_POLL_S = 50e-6
_MAX_POLL_S = 0.025
# A small write ends sooner than a thread can sleep and wake, so it is first polled without pause.
_SMALL_WRITE_BYTES = 256 << 10
_EAGER_POLL_S = 200e-6


@dataclass(slots=True, eq=False)
class _Flight:
    write_id: int
    handle: Handle
    troubled: bool = False  # UNKNOWN has been reported.
    fenced: bool = False


@dataclass(slots=True, eq=False)
class _RemoteWindow:
    endpoint: Endpoint
    name: bytes
    flights: list[_Flight] = field(default_factory=list)  # Oldest first.
    active_at: float = 0.0
    eager_until: float = 0.0
    poll_at: float = 0.0
    leaving: bool = False
    failed: bool = False  # Its next write must attach it again.


class Sender:
    def __init__(self, agent: Agent, report: Callable[[Completion], None]) -> None:
        self._agent = agent
        self._report = report
        self._targets: dict[bytes, _RemoteWindow] = {}
        self._busy: set[_RemoteWindow] = set()  # Those with flights.
        self._half_posted: dict[int, str] = {}  # Why each failed. They end when the agent does.
        self._failed_attaches: dict[bytes, tuple[Endpoint, float]] = {}  # By name: what, and when.
        self._attach_failures = self._detaches = 0
        self._retired = False
        self._close_at = math.inf

    @property
    def open_handles(self) -> int:
        return self._agent.open_handles

    @property
    def target_names(self) -> list[bytes]:
        return list(self._targets)

    @property
    def next_poll_at(self) -> float:
        return min((target.poll_at for target in self._busy), default=math.inf)

    @property
    def is_worn(self) -> bool:
        """Whether it should give way, once another is ready."""
        return self._retired or self._detaches >= max(_MAX_DETACHES, len(self._targets))

    def accepts(self, job: WriteJob) -> bool:
        """An agent knows one connection per name, and cannot drop one that has writes on it."""
        if self._retired:
            return False
        if target := self._targets.get(job.target_name):
            return target.endpoint.metadata == job.target.metadata and not target.failed
        if failure := self._failed_attaches.get(job.target_name):
            endpoint, failed_at = failure
            is_recent = time.monotonic() < failed_at + _SAME_AGENT_RETRY_S
            return is_recent and endpoint == job.target
        return not self._agent.is_deaf

    def retire(self) -> None:
        self._retired = True

    def is_finished(self, now: float) -> bool:
        """Whether it is time to close this sender."""
        return self._retired and (now >= self._close_at or not self._has_unfenced_flights())

    def send(self, job: WriteJob) -> None:
        if job.target_name not in self._targets and (cause := shortage(TO_ATTACH)):
            self._report(Completion(job.id, Outcome.REFUSED, cause))
            return
        try:
            target = self._targets.get(job.target_name) or self._attach(job)
        except Exception as error:
            self._note_failed_attach(job)
            self._report(Completion(job.id, Outcome.REFUSED, str(error)))
            return
        target.leaving = False
        due_at = target.poll_at if target.flights else math.inf
        try:
            handle = self._agent.prepare(target.name, job.target, job.sources, job.destinations)
        except Exception as error:
            target.failed = True
            self._report(Completion(job.id, Outcome.REFUSED, str(error)))
        else:
            self._post(target, _Flight(job.id, handle))
        target.active_at = time.monotonic()
        if len(job.sources) * job.target.block_len <= _SMALL_WRITE_BYTES:
            target.eager_until = target.active_at + _EAGER_POLL_S
        self._schedule(target)
        # A stream of new writes must not put off the polling of an old one.
        target.poll_at = min(target.poll_at, due_at)

    def poll(self, now: float) -> None:
        for target in [target for target in self._busy if target.poll_at <= now]:
            self._poll_flights(target)
            self._schedule(target)

    def detach(self, endpoint: Endpoint) -> None:
        for target in list(self._targets.values()):
            if target.endpoint.metadata == endpoint.metadata:
                target.leaving = True
                self._schedule(target)

    def fence(self, write_ids: Collection[int]) -> None:
        for target in self._busy:
            for flight in target.flights:
                if flight.write_id in write_ids:
                    flight.fenced = True
                    self._close_soon()

    def close(self, reason: str) -> None:
        """Destroy the agent, and only then say that its sources are no longer read."""
        self._agent.close()
        unended = {flight.write_id: reason for target in self._busy for flight in target.flights}
        self._targets.clear()
        self._busy.clear()
        for write_id, detail in (unended | self._half_posted).items():
            self._report(Completion(write_id, Outcome.BROKEN, detail))

    def _attach(self, job: WriteJob) -> _RemoteWindow:
        target = _RemoteWindow(job.target, self._agent.attach(job.target))
        self._targets[job.target_name] = target
        self._failed_attaches.pop(job.target_name, None)
        return target

    def _note_failed_attach(self, job: WriteJob) -> None:
        self._failed_attaches.setdefault(job.target_name, (job.target, time.monotonic()))
        self._attach_failures += 1
        if self._attach_failures >= _MAX_FAILED_ATTACHES:
            self.retire()

    def _post(self, target: _RemoteWindow, flight: _Flight) -> None:
        target.flights.append(flight)
        self._busy.add(target)
        try:
            if self._agent.post(flight.handle):
                self._end(target, flight, Outcome.DONE)
        except Disconnected as error:
            self._disconnect(target, flight, error)
        except NixlError as error:
            self._abandon_post(target, flight, error)

    def _poll_flights(self, target: _RemoteWindow) -> None:
        for flight in list(target.flights):
            try:
                if self._agent.is_done(flight.handle):
                    self._end(target, flight, Outcome.DONE)
                    target.active_at = time.monotonic()
                elif not flight.troubled:
                    return  # Later writes queue behind it, and every poll releases the GIL.
            except Disconnected as error:
                self._disconnect(target, flight, error)
            except NixlError as error:
                if target.failed:
                    self.fence([flight.write_id])  # No better answer will come.
                if not flight.troubled:
                    flight.troubled = True
                    self._report(Completion(flight.write_id, Outcome.UNKNOWN, str(error)))

    def _schedule(self, target: _RemoteWindow) -> None:
        """Set the target's next poll, or let go of it if that is due."""
        if target.flights:
            now = time.monotonic()
            pause_s = min(max((now - target.active_at) * _POLL_FRACTION, _MIN_POLL_S), _MAX_POLL_S)
            target.poll_at = now if now < target.eager_until else now + pause_s
            return
        self._busy.discard(target)
        # A retired agent may hold handles that point into the target's metadata.
        if (target.leaving or target.failed) and not self._retired:
            del self._targets[target.name]
            self._detaches += 1
            try:
                self._agent.detach(target.name)
            except NixlError as error:
                logger.debug("replacing a NIXL agent that could not detach: %s", error)
                self.retire()

    def _end(
        self, target: _RemoteWindow, flight: _Flight, outcome: Outcome, detail: str = ""
    ) -> None:
        try:
            self._agent.release(flight.handle)
        except NixlError as error:
            logger.warning("replacing a NIXL agent that could not release a handle: %s", error)
            self.retire()
        target.flights.remove(flight)
        self._report(Completion(flight.write_id, outcome, detail))

    def _disconnect(self, target: _RemoteWindow, flight: _Flight, error: Disconnected) -> None:
        target.failed = True
        self._end(target, flight, Outcome.BROKEN, str(error))

    def _abandon_post(self, target: _RemoteWindow, flight: _Flight, error: NixlError) -> None:
        """Part of the write may be running, and its handle's status no longer tells."""
        target.flights.remove(flight)
        self._half_posted[flight.write_id] = str(error)
        self._close_soon()
        if self._has_unfenced_flights():  # The ending waits for them, but the news need not.
            self._report(Completion(flight.write_id, Outcome.UNKNOWN, str(error)))

    def _close_soon(self) -> None:
        self.retire()
        self._close_at = min(self._close_at, time.monotonic() + FENCE_GRACE_S)

    def _has_unfenced_flights(self) -> bool:
        return any(not flight.fenced for target in self._busy for flight in target.flights)
