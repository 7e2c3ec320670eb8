"""A few nodes on one timeline and one network."""

import logging
import random
from collections.abc import Callable
from typing import Self

from kvpeer.lab.simulation.audit import Asks
from kvpeer.lab.simulation.engine import Engine
from kvpeer.lab.simulation.granting import GrantingEngine
from kvpeer.lab.simulation.network import Network, Wires
from kvpeer.lab.simulation.process import Process, Spec
from kvpeer.lab.simulation.tables import table_sizes
from kvpeer.lab.simulation.timeline import Timeline, Violation
from tiering import Layout, Load
from transports.log import logger

SMALL_BLOCKS = Layout(block_bytes=64)

# Longer than any timeout, and any memory of a peer or an offer.
FOR_EVER_S = 10_000.0


class World:
    """Use it in a `with`, during which the nodes' warnings go to the timeline and not the log."""

    def __init__(self, wires: Wires | None = None, seed: int = 0) -> None:
        self.dice = random.Random(seed)
        self.timeline = Timeline()
        self.network = Network(self.timeline, wires or Wires(), self.dice)
        self.engines: dict[str, Engine] = {}  # The latest run of each node.
        self._runs: list[Engine] = []
        self._asks: Asks = {}

    def __enter__(self) -> Self:
        logger.addFilter(self._divert)
        return self

    def __exit__(self, *exception: object) -> None:
        logger.removeFilter(self._divert)
        for engine in self._runs:
            for load in engine.loads:
                load.release()  # Or it would call on this world whenever it is collected.

    def start(
        self,
        name: str,
        slots: int = 32,
        layout: Layout = SMALL_BLOCKS,
        grants_slots: bool = False,
        others: tuple[Layout, ...] = (),
        **settings: object,
    ) -> Engine:
        return self.launch(
            Spec(name, slots, layout, settings, grants_slots=grants_slots, others=others)
        )

    def launch(self, spec: Spec) -> Engine:
        self.timeline.note(spec.name, "starts")
        # In no order, as real ones are, but short enough to read.
        incarnation = (self.dice.randrange(1, 16) << 12 | len(self._runs)) << 16
        process = Process(spec, incarnation, self.timeline, self.network, self._asks)
        engine = GrantingEngine(process) if spec.grants_slots else Engine(process)
        self.engines[spec.name] = engine
        neighbours = [engine, *(Engine(process, at + 1) for at in range(len(spec.others)))]
        for each in neighbours:
            each.neighbours = neighbours
        self._runs += neighbours
        return engine

    def kill(self, name: str) -> None:
        """Its queued frames are lost. A node that is parted from it is not told."""
        for other in self.engines:
            if other != name and not self.network.is_parted(name, other):
                self.network.cut(name, other)
        self.engines[name].process.exit()

    def wait_for(self, what: str, condition: Callable[[], object], within_s: float = 60.0) -> None:
        if not self.timeline.run(within_s, condition):
            raise Violation(f"waited {within_s:g} s for {what}")

    def drain(self, within_s: float = 120.0, poll_s: float = 0.25) -> None:
        """Let go of every load. All rounds, offers, pins and quarantines must then end."""
        give_up_at = self.timeline.now + within_s
        for engine in self.living():
            for load in engine.loads:
                _release_when_done(engine, load)
        self.timeline.run(0.01)
        while busy := {e.name: left for e in self.living() if (left := e.process.leftovers())}:
            if self.timeline.now >= give_up_at:
                raise Violation(f"not idle after {within_s:g} s: {busy}")
            self.timeline.run(poll_s)

    def settle(self) -> None:
        """Drain, then wait until every node sleeps with no timer set and nothing in any table."""
        self.drain()
        self.wait_for("every node to sleep", lambda: self.timeline.is_quiet, FOR_EVER_S)
        for engine in self.living():
            process = engine.process
            if left := table_sizes(process.core) | process.leftovers():
                raise Violation(f"{engine.name} sleeps with {left}")
            if not all(load.wait_until_retired(0) for load in engine.loads):
                raise Violation(f"{engine.name} has a load that never retired")
            results = sum(process.node.describe().loads.values())
            if results != (loads := sum(len(each.loads) for each in engine.neighbours)):
                raise Violation(f"{engine.name} had {results} results of {loads} loads")

    def living(self) -> list[Engine]:
        return [each for e in self.engines.values() if e.process.is_alive for each in e.neighbours]

    def _divert(self, record: logging.LogRecord) -> bool:
        self.timeline.note("-", "log:", record.getMessage())
        return False


def _release_when_done(engine: Engine, load: Load) -> None:
    load.add_done_callback(lambda _: engine.release(load))
