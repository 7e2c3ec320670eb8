"""One run of one node: a production `Node` whose threads are steps on the timeline."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from kvpeer.lab.memory import MemoryOrderedTransport, MemoryTransport
from kvpeer.lab.simulation.audit import Asks, Audit
from kvpeer.lab.simulation.ledger import LedgerPool
from kvpeer.lab.simulation.network import Network, Place, address_of, alias_of
from kvpeer.lab.simulation.taps import SimulatedDriver, TappedLink, TappedTransport
from kvpeer.lab.simulation.timeline import Action, Timeline
from kvpeer.lab.simulation.work_meter import WorkMeter
from p2p import Layout, Settings
from p2p.discovery import Discovery, open_discovery
from p2p.driver import Driver
from tiering import Parts
from tiering.node.local import LocalClient
from tiering.node.node import Node
from tiering.store.memory import Memory
from transports import ControlLink, DataTransport, Write
from transports.faults import Fault, Plan, Rule
from transports.ordered import Receive

WAKE_S = 0.0001
SPARE_SLOT = 0  # The first that is taken. At a smaller stride, slot 0 lies within it.
RECEIVE_TIMEOUT_S = 30.0  # As in `DistributedTransport`.


@dataclass(frozen=True)
class Spec:
    name: str
    slots: int
    layout: Layout
    settings: dict[str, object]
    discovery: Callable[..., Discovery] = open_discovery
    grants_slots: bool = False  # Its engine owns the pool, as vLLM does.
    others: tuple[Layout, ...] = ()  # More models, whose blocks are no larger.


class Process:
    def __init__(
        self, spec: Spec, incarnation: int, timeline: Timeline, network: Network, asks: Asks
    ) -> None:
        self.spec, self.name, self.incarnation = spec, spec.name, incarnation
        self.is_alive = True
        self.resumed_at = -math.inf
        self._timeline, self._network = timeline, network
        self._place = Place(spec.name)
        self._put_off: list[Action] = []
        self._is_woken = False
        self._alarm_at = math.inf
        self.meter = WorkMeter()
        self.longest_step_lines = 0
        self._worked_from = (0.0, 0)  # When its last step began, and the lines run by then.

        self.pools: dict[int, LedgerPool] = {}
        self.audit = Audit(self.pools, asks, self.fail)
        parts = Parts(
            link=self._open_link,
            transport=self._open_transport,
            pool=self._open_pool,
            driver=self._open_driver,
            discovery=spec.discovery,
        )
        # One slot more than the node is meant to have, for the copy in which a bit is flipped.
        size, settings = spec.layout.block_bytes, Settings.parse(spec.settings)
        self.node = Node((spec.slots + 1) * size, settings, parts, None if spec.others else size)
        self.core, self.clients = self.driver.core, [LocalClient(self.node, spec.layout)]
        self._spare_lease = self.clients[0].lease()
        self.transport.add_spare_slots(self.clients[0].take(self._spare_lease, 1))
        self.clients += [LocalClient(self.node, layout) for layout in spec.others]
        self.node.start()

    def _open_pool(self, memory: Memory, block_bytes: int) -> LedgerPool:
        self.pools[block_bytes] = LedgerPool(memory, block_bytes, self.fail)
        return self.pools[block_bytes]

    def _open_link(self, settings: Settings) -> ControlLink:
        self.inbox = self._network.memory.link(address_of(self.name), [alias_of(self.name)])
        self.inbox.on_wake = self._wake
        self._network.places[self.inbox] = self._place
        self.link = TappedLink(self, self.inbox)
        return self.link

    def _open_transport(self, pool: memoryview, block_bytes: int, _: Settings) -> DataTransport:
        inner: MemoryTransport
        if self._network.wires.is_ordered:
            inner = self._network.memory.ordered_transport(pool, block_bytes)
            inner.on_landing = self.audit.landing
        elif hosts := self._network.wires.hosts:
            inner = self._network.memory.ticketed_transport(pool, block_bytes)
            inner.host = f"host {ord(self.name[0]) % hosts}"
        else:
            inner = self._network.memory.transport(pool, block_bytes)
        inner.on_read, inner.may_land = self._on_read, self.audit.may_land
        self._network.places[inner] = self._place
        self._data_plane = inner
        self.transport = TappedTransport(self, inner, pool)
        return self.transport

    def _open_driver(
        self,
        link: ControlLink,
        transport: DataTransport,
        pool: memoryview,
        settings: Settings,
    ) -> Driver:
        self.driver = SimulatedDriver(self, link, transport, pool, settings)
        return self.driver

    # Time

    def now(self) -> float:
        """A process that is charged for its work runs ahead, and the others catch up."""
        began_at, lines = self._worked_from
        worked_until = began_at + (self.meter.lines - lines) * self._network.wires.line_s
        return max(self._timeline.now, worked_until)

    def later(self, delay_s: float, action: Action) -> None:
        """The action waits while the process is frozen, and dies with it."""
        self._timeline.after(delay_s, partial(self._run, action))

    def after_about(self, delay_s: float, action: Action) -> None:
        self._network.after_about(delay_s, partial(self._run, action))

    def _run(self, action: Action) -> None:
        if self.is_frozen:
            self._put_off.append(action)
        elif self.is_alive:
            action()

    def _wake(self) -> None:
        if not self._is_woken:
            self._is_woken = True
            self.after_about(WAKE_S, self._step)

    def _ring(self, alarm_at: float) -> None:
        if alarm_at == self._alarm_at:
            self._alarm_at = math.inf
            self._wake()

    def _step(self) -> None:
        if (busy_s := self.now() - self._timeline.now) > 0:
            self.later(busy_s + WAKE_S, self._step)
            return
        self._is_woken = False
        step_at = self._charged_step() if self._network.wires.line_s else self.driver.step()
        if self.inbox.has_news:
            self._wake()
        if step_at < self._alarm_at:
            self._alarm_at = step_at
            self.later(max(0.0, step_at - self._timeline.now), partial(self._ring, step_at))
        self._check_bounds()

    def _charged_step(self) -> float:
        self._worked_from = (self.now(), before := self.meter.lines)
        with self.meter.counting():
            step_at = self.driver.step()
        self.longest_step_lines = max(self.longest_step_lines, self.meter.lines - before)
        return step_at

    # What befalls it

    @property
    def is_frozen(self) -> bool:
        return self._place.is_frozen

    def inject(self, *rules: Rule, seed: int = 0) -> None:
        """Replace the faults of its link and transport. No rules means no faults."""
        self.note("now suffers", ", ".join(rule.fault for rule in rules) or "no faults")
        self.link.set_plan(Plan(rules, seed))
        self.transport.set_plan(Plan(rules, seed))

    def freeze(self) -> None:
        if self.is_alive:
            self.note("freezes")
            self._place.is_frozen = True

    def resume(self) -> None:
        if self.is_frozen:
            self.note("resumes")
            self._place.is_frozen, self.resumed_at = False, self.now()
            while self._put_off:
                self.after_about(WAKE_S, self._put_off.pop(0))
            self._network.retry_held()

    def exit(self) -> None:
        """Frames that it has sent, and blocks that it has read, may still arrive."""
        if self.is_alive:
            self.note("exits")
            self.is_alive = self._place.is_frozen = False
            self.driver.close()
            self._network.retry_held()

    # Checks and notes

    def note(self, verb: str, subject: object = "") -> None:
        self._timeline.note(self.name, verb, subject)

    def fail(self, problem: str) -> None:
        self._timeline.fail(self.name, problem)

    @contextmanager
    def noting_faults(self, fired: Counter[Fault]) -> Iterator[None]:
        before = dict(fired)
        try:
            yield
        finally:
            for fault, count in fired.items():
                if count != before.get(fault):
                    self.note("FAULT", fault)

    def leftovers(self) -> dict[str, int]:
        """What keeps it from being idle."""
        held = {
            "pinned": sum(len(pool.pin_counts) for pool in self.pools.values()),
            "tickets": getattr(self._data_plane, "open_tickets", 0),
            "taken_slots": sum(len(pool.takings) for pool in self.pools.values()) - 1,
        }
        return {name: size for name, size in (self.node.describe().tables | held).items() if size}

    def receiving(self, receive: Receive) -> None:
        assert isinstance(self._data_plane, MemoryOrderedTransport)
        self.note(f"posts receive #{receive.id} into", receive.slots or "scratch")
        self.audit.receiving(receive)
        self.later(RECEIVE_TIMEOUT_S, partial(self._data_plane.time_out, receive))

    def _on_read(self, write: Write, index: int) -> None:
        if write.sources[index] != SPARE_SLOT:
            self.audit.read(write, index)

    def _check_bounds(self) -> None:
        for pool in self.pools.values():
            counts = pool.count()
            if (counts.taken, counts.pinned) != (len(pool.takings), len(pool.pin_counts)):
                self.fail("the pool has lost count of its slots")
        if len(self.core.sessions.contacts.sessions) > self.node.settings.max_peers:
            self.fail("it has sessions with more peers than max_peers")
        if self.core.tables()["fetches"] > sum(pool.num_owned for pool in self.pools.values()):
            self.fail("it has more fetches than slots")
