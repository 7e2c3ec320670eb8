"""The one driver: it connects the core to a control link and a data transport.

`Driver.step` is the whole main loop. `threaded.py` runs it on a thread against the real clock,
and the simulator runs it against a fake one.
"""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from p2p.checksums import UNKNOWN, completed, on_the_wire, sums_of
from p2p.core.admin import Host
from p2p.core.clock import Action, Clock, Timer
from p2p.core.core import Core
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
    IssueTicket,
    ReuseWindow,
    RevokeTicket,
    Send,
)
from p2p.core.messages import PING_KEY, encode
from p2p.core.settings import Settings
from transports import Completion, ControlLink, DataTransport, Endpoint, Lost, Outcome, Write
from transports.data import BLANK
from transports.log import logger
from transports.ordered import OrderedTransport, Receive
from transports.paths import Expect, TicketedTransport

# Each kind of work gets this long in a step, so none of them can hold up another.
TURN_S = 0.004

# Waking this late means that the process was paused, or starved.
PAUSE_S = 0.05

# Sleeping for less could leave the clock where it was, once it has been rounded.
SHORTEST_SLEEP_S = 1e-6
POLL_AGAIN_S = 0.02  # After a poll that raised. The transport may not wake us a second time.

NEVER_TAKEN_S = 5.0  # Five times what a fence of NIXL's writes takes.
MOST_BUGS_LOGGED = 20  # They are all counted.

# Summing less than this takes less time than handing it to another thread.
INLINE_CHECKSUM_BYTES = 256 << 10


class Driver(ABC):
    def __init__(
        self,
        link: ControlLink,
        transport: DataTransport,
        pool: memoryview,
        settings: Settings,
        incarnation: int,
    ) -> None:
        self.link, self.transport = link, transport
        self._pool = pool.cast("B")
        self._calls: deque[Action] = deque()
        self.has_started = False
        self._arrivals: deque[Action] = deque()
        self._raised: dict[int, Timer] = {}  # Writes whose submission raised, until they end.
        self._step_at = math.inf
        self._paused_s = 0.0
        self._out_of_step: set[Endpoint] = set()
        endpoint = transport.start(link.wake)
        ordered = isinstance(transport, OrderedTransport)
        clocks = Clock(self.now()), Clock(self.now())
        context = Context(link.address, incarnation, settings, endpoint, ordered, *clocks)
        if isinstance(transport, TicketedTransport):
            self._tickets = transport
            context.reach = transport.listen(link.address, link.admission)
        context.needs_new_window = lambda: transport.needs_new_window
        self.core = Core(context)
        self._retry = Timer(context.clock)

    @abstractmethod
    def now(self) -> float: ...

    @abstractmethod
    def in_background(self, job: Callable[[], None], urgent: bool) -> None:
        """Run slow work elsewhere. An urgent job is short, and must not wait behind a long one."""

    @property
    def is_current_thread(self) -> bool:
        """If so, waiting for the driver would be waiting for ever."""
        return False

    def start(self, host: Host) -> None:
        self.core.host, self.has_started = host, True

    def call(self, *actions: Action) -> None:
        """Run `actions` soon, in order. This is the only way in from another thread."""
        self._calls.extend(actions)
        self.link.wake()

    def step(self) -> float:
        """Do a turn of each kind of work. Returns when to step again, if nothing wakes us first."""
        context = self.core.context
        now = self.now()  # Before reading the inbox, so that it holds all that came by now.
        if now > self._step_at + PAUSE_S:
            self._paused_s += now - self._step_at
        context.clock.now, self._step_at = now, now
        context.awake.now = max(context.awake.now, now - self._paused_s)
        self._apply_effects()  # Only a bug leaves any.
        self._run_queue(self._calls)
        if not self._arrivals:
            self._read_inbox()
        self._run_queue(self._arrivals)
        context.is_behind = bool(self._arrivals)
        self._take_turn(context.clock.fire_next)
        self._take_turn(context.awake.fire_next)
        self._run_queue(context.chores)
        if not (self._calls or self._arrivals or context.chores):
            wait_s = min(context.clock.wait_s, context.awake.wait_s)
            self._step_at = now + max(wait_s, SHORTEST_SLEEP_S) if wait_s > 0 else now
        return self._step_at

    def report_bug(self, error: Exception) -> None:
        counts = self.core.context.counts
        counts["internal_errors"] += 1
        if counts["internal_errors"] <= MOST_BUGS_LOGGED:
            logger.error("internal error", exc_info=error)

    def close(self) -> None:
        # The data plane goes first: a stock peer frees its slots the moment that the link drops.
        self.transport.close()
        self.link.close()
        self._pool.release()  # Its owner may want to unmap it.

    def _run_queue(self, actions: deque[Action]) -> None:
        if actions:
            self._take_turn(partial(_run_next, actions))

    def _take_turn(self, do_one: Callable[[], bool]) -> None:
        """One thing at a time, so that a bug in one loses none of the rest."""
        ends_at = self.now() + TURN_S
        while do_one():
            self._apply_effects()
            if self.now() >= ends_at:
                return

    def _read_inbox(self) -> None:
        core = self.core
        try:
            self._arrivals += [partial(self._completed, news) for news in self.transport.poll()]
        except Exception as error:
            # Its writes may be running, so they stay pinned. If this lasts, they stall.
            core.context.warn("polling the transport failed", repr(error))
            self._retry.set_in(POLL_AGAIN_S, lambda: None)
            for write_id in self._raised:
                self._await_ending(write_id)
        for event in self.link.receive():
            if isinstance(event, Lost):
                self._arrivals.append(partial(core.lost, event))
            else:
                self._arrivals.append(
                    partial(core.receive, event.sender, event.frame, event.origin)
                )

    def _apply_effects(self) -> None:
        effects = self.core.context.effects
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
            case Find(space, keys) if all(k.startswith(PING_KEY, len(space.prefix)) for k in keys):
                effect.reply([BLANK] * len(keys), None)
            case Find(space):
                space.owner.find(effect)
            case Receive():
                assert isinstance(self.transport, OrderedTransport)
                self.transport.receive(effect)
            case IssueTicket():
                self._issue(effect)
            case RevokeTicket(id):
                self._tickets.revoke(id)
            case HangUp(peer):
                self.link.hang_up(peer)
            case Detach(target):
                self.transport.detach(target)
            case FenceWrites(write_ids):
                self.transport.fence_writes(write_ids)
            case ReuseWindow(window):
                self.transport.reuse_window(window)
            case FenceWindow():
                self.in_background(partial(self._fence_window, effect), urgent=False)

    def _submit(self, write: Write) -> None:
        if write.target in self._out_of_step:
            self.core.completed(Completion(write.id, Outcome.REFUSED, "the link is out of step"))
            return
        try:
            self.transport.submit(write)
        except Exception as error:
            # The transport broke its contract, so who knows how far the write got.
            if self.core.context.ordered:
                self._out_of_step.add(write.target)  # The next write might get this one's receive.
            self.core.completed(Completion(write.id, Outcome.UNKNOWN, repr(error)))
            self._raised[write.id] = Timer(self.core.context.awake)
            self._await_ending(write.id)
            self.transport.fence_writes([write.id])

    def _await_ending(self, write_id: int) -> None:
        """A fenced write ends soon. If the transport has no word of it, it never took it."""
        never_taken = partial(self._completed, Completion(write_id, Outcome.BROKEN))
        self._raised[write_id].set_in(NEVER_TAKEN_S, never_taken)

    def _completed(self, news: Completion) -> None:
        if news.write_id in self._raised and news.outcome.is_ending:
            self._raised.pop(news.write_id).cancel()
            news = replace(news, outcome=Outcome.BROKEN)
        self.core.completed(news)

    def _issue(self, ticket: IssueTicket) -> None:
        space, slots, sums = ticket.space, ticket.slots, ticket.sums

        def landed(start: int, count: int) -> None:
            if sums is not None:
                span = slice(start, start + count)
                keys = space.outward(ticket.keys[span])
                sums[span] = sums_of(self._pool, space.block_bytes, keys, slots[span])

        self._tickets.expect(Expect(ticket.id, slots, space.block_bytes, landed))

    def _sum(self, request: Checksum) -> None:
        """The slots are pinned or taken until the reply, so their sums are ours to set."""
        space, slots, block_bytes = request.space, request.slots, request.space.block_bytes
        kept = None if BLANK in slots else space.owner.sums
        known = request.known or [UNKNOWN] * len(slots)
        if kept and request.is_stored:
            known = [kept[slot] for slot in slots]
        unknown = known.count(UNKNOWN)

        def compute() -> bytes | None:
            try:
                keys = space.outward(request.keys) if unknown else ()
                sums = completed(known, self._pool, block_bytes, keys, slots)
            except Exception as error:
                self.call(partial(self.report_bug, error))
                return None
            if kept and (unknown or not request.is_stored):
                for slot, sum in zip(slots, sums, strict=True):
                    kept[slot] = sum
            return on_the_wire(sums)

        if unknown * block_bytes <= INLINE_CHECKSUM_BYTES:
            request.reply(compute())
        else:
            self.in_background(lambda: self.call(partial(request.reply, compute())), urgent=True)

    def _fence_window(self, request: FenceWindow) -> None:
        try:
            self.call(partial(request.reply, self.transport.fence_window()))
        except Exception as error:
            self.call(partial(self.core.context.warn, "the fence failed", repr(error)))
            self.call(partial(request.reply, None))


def _run_next(actions: deque[Action]) -> bool:
    if not actions:
        return False
    actions.popleft()()
    return True
