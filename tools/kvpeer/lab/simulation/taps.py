"""A tier's link, transport and driver, reporting what passes to the timeline and the audit."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from p2p import Settings
from p2p.core.effects import Checksum, Effect
from p2p.core.messages import WireError, decode
from p2p.driver import Driver
from transports import (
    Completion,
    ControlLink,
    DataTransport,
    Endpoint,
    Lost,
    Received,
    Write,
)
from transports.faults import Fault, FaultyLink, FaultyTransport, InjectedFault, Plan
from transports.ordered import Receive

if TYPE_CHECKING:
    from kvpeer.lab.simulation.process import Process

SHORT_JOB_S = 0.002
LONG_JOB_S = 0.03


class TappedLink(FaultyLink):
    def __init__(self, process: "Process", inner: ControlLink) -> None:
        super().__init__(inner, Plan(), clock=process.now, timer=process.later)
        self._process = process

    def send(self, peer: str, frame: bytes) -> None:
        process, message = self._process, decode(frame)
        process.note(f"sends {peer}", message)
        process.audit.sent(message, process.core.context.endpoint)
        with process.noting_faults(self.fired):
            super().send(peer, frame)

    def receive(self) -> list[Received | Lost]:
        batch = super().receive()
        for news in batch:
            if isinstance(news, Lost):
                self._process.note("loses", news)
                continue
            try:
                self._process.note(f"hears {news.sender}", decode(news.frame))
            except WireError as error:
                self._process.note(f"cannot read {news.sender}", error)
        return batch


class TappedTransport(FaultyTransport):
    def __init__(self, process: "Process", inner: DataTransport, pool: memoryview) -> None:
        super().__init__(inner, Plan(), pool=pool, clock=process.now, timer=process.later)
        self.fences_to_fail = 0
        self._failed_fences = 0
        self._process = process

    @property
    def breakdowns(self) -> int:
        """Polls and fences that have raised."""
        return self.fired[Fault.RAISE_ON_POLL] + self._failed_fences

    def submit(self, write: Write) -> None:
        process = self._process
        process.note("writes", write)
        process.audit.submitted(write)
        with process.noting_faults(self.fired):
            super().submit(write)

    def poll(self) -> list[Completion]:
        try:
            completions = super().poll()
        except InjectedFault:
            self._process.note("FAULT", Fault.RAISE_ON_POLL)
            raise
        for completion in completions:
            self._process.note("is told that", completion)
            self._process.audit.write_ended(completion.write_id, completion.outcome)
        return completions

    def fence_window(self) -> Endpoint:
        if self.fences_to_fail:
            self.fences_to_fail -= 1
            self._failed_fences += 1
            raise InjectedFault("injected fault: no new window")
        window = super().fence_window()
        self._process.note("fences, and opens", window.metadata)
        return window


class SimulatedDriver(Driver):
    def __init__(
        self,
        process: "Process",
        link: ControlLink,
        transport: DataTransport,
        pool: memoryview,
        settings: Settings,
    ) -> None:
        self._process = process
        super().__init__(link, transport, pool, settings, process.incarnation)

    def now(self) -> float:
        return self._process.now()

    def in_background(self, job: Callable[[], None], urgent: bool) -> None:
        self._process.after_about(SHORT_JOB_S if urgent else LONG_JOB_S, job)

    def _apply(self, effect: Effect) -> None:
        if isinstance(effect, Checksum):
            self._process.audit.summing(effect.space.block_bytes, effect.keys, effect.slots)
        elif isinstance(effect, Receive):
            self._process.receiving(effect)
        super()._apply(effect)
