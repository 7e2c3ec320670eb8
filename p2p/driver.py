"""The one driver: it connects a node to a control link and a data transport.

`Driver.step` is the whole main loop. `threaded.py` runs it on a thread against the real clock,
and the simulator runs it against a fake one.
"""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from functools import partial

from p2p.checksums import checksums
from p2p.core.clock import Clock
from p2p.core.effects import (
    Call,
    Checksum,
    Context,
    Detach,
    Effect,
    FenceWindow,
    FenceWrites,
    Find,
    HangUp,
    Send,
)
from p2p.core.layout import Layout
from p2p.core.messages import PING_KEY, encode
from p2p.core.node import Node, Owner
from p2p.core.settings import Settings
from transports import Completion, ControlLink, DataTransport, Endpoint, Lost, Outcome, Write
from transports.data import BLANK
from transports.ordered import OrderedTransport, Receive

# Waking this late means that the process was paused. Its sockets and writers then get a moment
# to catch up before any peer is blamed for the silence.
PAUSE_S = 0.1
CATCH_UP_S = 0.05

# Summing less than this takes less time than handing it to another thread.
INLINE_CHECKSUM_BYTES = 256 << 10


class Driver(ABC):
    def __init__(
        self,
        link: ControlLink,
        transport: DataTransport,
        pool: memoryview,
        layout: Callable[[], Layout],
        settings: Settings,
        incarnation: int,
    ) -> None:
        self.link, self.transport = link, transport
        self._pool = pool.cast("B")
        self._calls: deque[Callable[[], object]] = deque()
        self._due: deque[Callable[[], object]] = deque()
        self._catching_up = False
        self._out_of_step: set[Endpoint] = set()
        endpoint = transport.start(link.wake)
        ordered = isinstance(transport, OrderedTransport)
        clock = Clock(self.now())
        self.node = Node(
            Context(link.address, incarnation, settings, endpoint, ordered, clock), layout
        )

    @abstractmethod
    def now(self) -> float: ...

    @abstractmethod
    def in_background(self, job: Callable[[], None], urgent: bool) -> None:
        """Run slow work elsewhere. An urgent job is short, and must not wait behind a long one."""

    def start(self, owner: Owner) -> None:
        self.node.owner = owner

    def call(self, *actions: Callable[[], object]) -> None:
        """Run `actions` in the next step. This is the only way in from another thread."""
        self._calls.extend(actions)
        self.link.wake()

    def step(self) -> float:
        """Do all that is due. Returns when to step again, if the link does not wake us first."""
        node, clock = self.node, self.node.context.clock
        clock.now = self.now()  # Before reading the inbox, so that it holds all that came by now.
        self._due += [self._calls.popleft() for _ in range(len(self._calls))]
        self._handle_due()
        self._due += [partial(node.completed, completion) for completion in self._poll()]
        for event in self.link.receive():
            if isinstance(event, Lost):
                self._due.append(partial(node.lost, event))
            else:
                self._due.append(partial(node.receive, event.sender, event.frame))
        self._handle_due()

        if clock.now > clock.sweep_at + PAUSE_S and not self._catching_up:
            self._catching_up, clock.sweep_at = True, clock.now + CATCH_UP_S
        elif clock.now >= clock.sweep_at:
            self._catching_up, clock.sweep_at = False, math.inf
            node.sweep()
            if node.context.effects:
                clock.sweep_soon()
            self._apply_effects()
        return clock.sweep_at

    def close(self) -> None:
        # The data plane goes first: a stock peer frees its slots the moment that the link drops.
        self.transport.close()
        self.link.close()
        self._pool.release()  # Its owner may want to unmap it.

    def _handle_due(self) -> None:
        """One at a time, so that a bug in one loses none of the rest."""
        while self._due:
            self.node.context.clock.sweep_soon()
            self._due.popleft()()
            self._apply_effects()

    def _poll(self) -> list[Completion]:
        try:
            return self.transport.poll()
        except Exception as error:
            # Its writes may be running, so they stay pinned. If this lasts, they stall.
            self.node.context.warn("polling the transport failed", repr(error))
            self.node.context.clock.sweep_soon()
            return []

    def _apply_effects(self) -> None:
        effects = self.node.context.effects
        while effects:
            self._apply(effects.popleft())

    def _apply(self, effect: Effect) -> None:
        match effect:
            case Call(action):
                action()
            case Send(peer, message):
                self.link.send(peer, encode(message))
            case Write():
                self._submit(effect)
            case Checksum():
                self._sum(effect)
            case Find(keys, _, reply) if all(key.startswith(PING_KEY) for key in keys):
                reply([BLANK] * len(keys), None)
            case Find():
                self.node.owner.find(effect)
            case Receive():
                assert isinstance(self.transport, OrderedTransport)
                self.transport.receive(effect)
            case HangUp(peer):
                self.link.hang_up(peer)
            case Detach(target):
                self.transport.detach(target)
            case FenceWrites(write_ids):
                self.transport.fence_writes(write_ids)
            case FenceWindow():
                self.in_background(partial(self._fence_window, effect), urgent=False)

    def _submit(self, write: Write) -> None:
        if write.target in self._out_of_step:
            self.node.completed(Completion(write.id, Outcome.REFUSED, "the link is out of step"))
            return
        try:
            self.transport.submit(write)
        except Exception as error:
            # The transport broke its contract, so who knows how far the write got.
            if self.node.context.ordered:
                self._out_of_step.add(write.target)  # The next write might get this one's receive.
            self.node.completed(Completion(write.id, Outcome.BROKEN, repr(error)))
            self.transport.fence_writes([write.id])

    def _sum(self, request: Checksum) -> None:
        block_bytes = self.node.context.endpoint.block_len
        compute = partial(checksums, self._pool, block_bytes, request.keys, request.slots)
        if len(request.slots) * block_bytes <= INLINE_CHECKSUM_BYTES:
            request.reply(compute())
        else:
            self.in_background(lambda: self.call(partial(request.reply, compute())), urgent=True)

    def _fence_window(self, request: FenceWindow) -> None:
        try:
            self.call(partial(request.reply, self.transport.fence_window()))
        except Exception as error:
            self.call(partial(self.node.context.warn, "the fence failed", repr(error)))
            self.call(partial(request.reply, None))
