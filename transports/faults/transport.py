"""A `DataTransport` that mistreats its writes."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import partial

from transports.data import Completion, DataTransport, Endpoint, Outcome, Write
from transports.faults.agenda import Agenda, Clock, Timer, real_timer
from transports.faults.plan import WRITE_FAULTS, Dice, Fault, Plan, Rule
from transports.ordered import OrderedTransport
from transports.paths import TicketedTransport

_REPOLL_S = 0.01


class InjectedFault(RuntimeError):
    pass


@dataclass(slots=True, eq=False)
class _Victim:
    """A write, from its submission until the inner transport has ended it."""

    write: Write
    waiting: bool = False  # For a timer.
    stalled: bool = False
    reported_unknown: bool = False
    reported_ending: bool = False
    false_ending: Completion | None = None  # Reported in place of the true one.
    spare_slot: int | None = None  # Holds the corrupt copy of one of its blocks.


class FaultyTransport:
    """It is an `OrderedTransport` or a `TicketedTransport` if `inner` is one.

    FLIP_BIT needs the `pool` and `spare_slots` in it that nothing else uses. It sends a corrupt
    copy from one of those, so the source is never touched. It cannot fire while all are in flight.
    """

    def __init__(
        self,
        inner: DataTransport,
        plan: Plan,
        *,
        pool: memoryview | None = None,
        spare_slots: Iterable[int] = (),
        clock: Clock = time.monotonic,
        timer: Timer = real_timer,
    ) -> None:
        self.fired: Counter[Fault] = Counter()
        self._inner = inner
        self._ordered = isinstance(inner, OrderedTransport)
        if isinstance(inner, OrderedTransport):
            self.receive = inner.receive
        if isinstance(inner, TicketedTransport):
            self.listen, self.expect, self.revoke = inner.listen, inner.expect, inner.revoke
        self._pool = pool
        self._spare_slots = list(spare_slots)
        self._lock = threading.RLock()
        self._wake: Callable[[], None] = lambda: None
        self._agenda = Agenda(clock, timer, lambda: self._wake())
        self._held: dict[int, _Victim] = {}
        self._posted: dict[int, _Victim] = {}
        self._completions: list[Completion] = []
        self._link_free_at = 0.0
        self.set_plan(plan)

    @property
    def windows_left(self) -> int | None:
        return self._inner.windows_left

    @property
    def needs_new_window(self) -> bool:
        return self._inner.needs_new_window

    @property
    def writes_under_way(self) -> int:
        """Those that are held back or running, even if their ending has been reported."""
        with self._lock:
            return len(self._held) + len(self._posted)

    def set_plan(self, plan: Plan) -> None:
        """Follow another plan from its start, from any thread. One without STALL also releases."""
        if plan.has(Fault.FLIP_BIT) and (self._pool is None or not self._spare_slots):
            raise ValueError("flip_bit needs the pool and spare_slots: pass FaultyTransport both")
        with self._lock:
            self._dice = Dice(plan, self.fired)
            if not plan.has(Fault.STALL):
                self.release()

    def add_spare_slots(self, slots: Iterable[int]) -> None:
        """For an owner that can only set slots aside once it is running, as with `Tier.reserve`."""
        with self._lock:
            self._spare_slots += slots

    def release(self) -> None:
        """Let stalled writes move. Any thread may call this."""
        with self._lock:
            for victim in self._held.values():
                victim.stalled = False
            self._wake()

    def start(self, wake: Callable[[], None]) -> Endpoint:
        self._wake = wake
        return self._inner.start(wake)

    def submit(self, write: Write) -> None:
        with self._lock:
            victim = self._held[write.id] = _Victim(write)
            rule = self._dice.roll(self._possible_faults(write))
            delay_s = 0.0 if rule is None else self._afflict(victim, rule)
            if write.id in self._held:
                self._hold(victim, delay_s)
                self._post_ready()
        if rule is not None and rule.fault in (Fault.RAISE_BEFORE_SUBMIT, Fault.RAISE_AFTER_SUBMIT):
            raise InjectedFault(f"injected fault: {rule.fault}")

    def poll(self) -> list[Completion]:
        with self._lock:
            self._agenda.run_due()
            self._post_ready()
            under_way = self._held or self._posted or self._completions
            if under_way and self._dice.roll([Fault.RAISE_ON_POLL]):
                # The wake-up that led here is spent, and its news has not been told.
                self._agenda.add(self._agenda.now() + _REPOLL_S, lambda: None)
                raise InjectedFault(f"injected fault: {Fault.RAISE_ON_POLL}")
            news = [told for heard in self._inner.poll() if (told := self._retell(heard))]
            completions, self._completions = self._completions + news, []
            return completions

    def detach(self, target: Endpoint) -> None:
        self._inner.detach(target)

    def fence_writes(self, write_ids: Collection[int]) -> None:
        with self._lock:
            for victim in list(self._held.values()):
                if victim.write.id in write_ids and not victim.reported_ending:
                    self._spoil(victim, Outcome.BROKEN, "the write was fenced")
                    self._post(victim)
            self._inner.fence_writes(write_ids)
            self._post_ready()

    def fence_window(self) -> Endpoint:
        return self._inner.fence_window()

    def reuse_window(self, endpoint: Endpoint) -> None:
        self._inner.reuse_window(endpoint)

    def close(self) -> None:
        self._inner.close()
        with self._lock:
            self._agenda.clear()
            for victim in self._held.values():
                if not victim.reported_ending:
                    self._report(victim, Outcome.BROKEN, "the transport closed")
            self._held.clear()

    def _possible_faults(self, write: Write) -> Collection[Fault]:
        """A fault that could not change this write must not count as fired."""
        faults = set(WRITE_FAULTS)
        if len(set(write.sources)) < 2:
            faults.remove(Fault.SWAP_BLOCKS)
        slots = 0 if self._pool is None else self._pool.nbytes // max(1, write.target.block_len)
        is_sound = len(write.sources) and all(0 <= slot < slots for slot in write.sources)
        if not is_sound or self._free_spare_slot() is None:
            faults.remove(Fault.FLIP_BIT)
        return faults

    def _afflict(self, victim: _Victim, rule: Rule) -> float:
        """Apply a fault, and return how long it holds the write back."""
        write, detail = victim.write, f"injected fault: {rule.fault}"
        match rule.fault:
            case Fault.REFUSE:
                self._spoil(victim, Outcome.REFUSED, detail)
                self._post(victim)
            case Fault.BREAK:
                half = len(write.sources) // 2
                sources, destinations = write.sources[:half], write.destinations[:half]
                victim.write = replace(write, sources=sources, destinations=destinations)
                victim.false_ending = Completion(write.id, Outcome.BROKEN, detail)
            case Fault.RAISE_BEFORE_SUBMIT:
                del self._held[write.id]
                self._report(victim, Outcome.REFUSED, detail)
            case Fault.UNKNOWN:
                self._report(victim, Outcome.UNKNOWN, detail)
            case Fault.STALL:
                victim.stalled = True
            case Fault.LATE_BROKEN:
                self._report(victim, Outcome.BROKEN, detail)
            case Fault.LATE_DONE:
                self._report(victim, Outcome.DONE)
            case Fault.FLIP_BIT:
                self._flip_bit(victim)
            case Fault.SWAP_BLOCKS:
                a, b = self._dice.random.sample(sorted(set(write.sources)), 2)
                swapped = [{a: b, b: a}.get(slot, slot) for slot in write.sources]
                victim.write = replace(write, sources=swapped)
            case Fault.SKIP_WRITE:
                self._report(victim, Outcome.DONE)
                del self._held[write.id]
        return rule.delay_s

    def _spoil(self, victim: _Victim, outcome: Outcome, detail: str) -> None:
        """Have the inner transport refuse the write, so an ordered one knows its turn was lost."""
        victim.write = replace(victim.write, sources=[-1], destinations=[-1])
        victim.false_ending = Completion(victim.write.id, outcome, detail)

    def _hold(self, victim: _Victim, delay_s: float) -> None:
        now = self._agenda.now()
        due_at = now + delay_s
        if throttle := self._dice.roll([Fault.THROTTLE]):
            size = len(victim.write.sources) * victim.write.target.block_len
            link_is_idle = len(self._held) == 1  # Fenced writes give their share back.
            start_at = now if link_is_idle else max(now, self._link_free_at)
            self._link_free_at = start_at + size / throttle.bytes_per_s
            due_at = max(due_at, self._link_free_at)
        if due_at > now:
            victim.waiting = True
            self._agenda.add(due_at, partial(setattr, victim, "waiting", False))

    def _post_ready(self) -> None:
        blocked: set[Endpoint] = set()
        for victim in list(self._held.values()):
            if not (victim.waiting or victim.stalled or victim.write.target in blocked):
                self._post(victim)
            elif self._ordered:
                blocked.add(victim.write.target)

    def _post(self, victim: _Victim) -> None:
        self._posted[victim.write.id] = self._held.pop(victim.write.id)
        self._inner.submit(victim.write)

    def _retell(self, heard: Completion) -> Completion | None:
        victim = self._posted.get(heard.write_id)
        if victim is None:
            return heard
        if heard.outcome is Outcome.UNKNOWN:
            return None if victim.reported_unknown or victim.reported_ending else heard
        if heard.outcome is Outcome.MOVING:
            return None if victim.reported_ending else heard
        del self._posted[heard.write_id]
        return None if victim.reported_ending else victim.false_ending or heard

    def _report(self, victim: _Victim, outcome: Outcome, detail: str = "") -> None:
        if outcome is Outcome.UNKNOWN:
            victim.reported_unknown = True
        else:
            victim.reported_ending = True
        self._completions.append(Completion(victim.write.id, outcome, detail))
        self._wake()

    def _free_spare_slot(self) -> int | None:
        busy = {victim.spare_slot for victim in (self._held | self._posted).values()}
        return next((slot for slot in self._spare_slots if slot not in busy), None)

    def _flip_bit(self, victim: _Victim) -> None:
        victim.spare_slot = spare = self._free_spare_slot()
        assert self._pool is not None and spare is not None
        pool, size = self._pool.cast("B"), victim.write.target.block_len
        sources = list(victim.write.sources)
        index = self._dice.random.randrange(len(sources))
        source, sources[index] = int(sources[index]), spare
        pool[spare * size : (spare + 1) * size] = pool[source * size : (source + 1) * size]
        byte, bit = divmod(self._dice.random.randrange(8 * size), 8)
        pool[spare * size + byte] ^= 1 << bit
        victim.write = replace(victim.write, sources=sources)
