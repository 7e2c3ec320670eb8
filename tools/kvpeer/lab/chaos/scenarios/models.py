"""Two models with different block sizes on one node, whose room changes hands during a fault."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from kvpeer.lab.chaos.blocks import BLOCK_BYTES
from kvpeer.lab.chaos.machine import EngineProcess, Machine
from kvpeer.lab.chaos.scenario import BOTH_PATHS, Table
from kvpeer.lab.chaos.spy import Mishap
from kvpeer.lab.chaos.trial import SLOTS, UNHURRIED, Trial
from kvpeer.lab.checks import require, wait_for
from tiering import Layout
from transports.faults import Fault, Rule

table = Table()

OTHER = Layout(BLOCK_BYTES * 5 // 8, "another model")  # So that most of its slots straddle two.
OTHER_SLOTS = SLOTS * 8 // 5


class _Rival:
    """An engine of the other model, which fills all the room that it can get."""

    def __init__(self, trial: Trial, engine: EngineProcess) -> None:
        self._trial, self._engine = trial, engine
        self._keys: list[bytes] = []

    def take_room(self) -> float:
        self.audit()
        self._keys = self._trial.prompt(blocks=OTHER_SLOTS)
        return self._engine.put(self._keys) / OTHER_SLOTS

    def take_nearly_all(self) -> None:
        wait_for("the other model to get the room", lambda: self.take_room() >= 0.9)

    def audit(self) -> None:
        self._trial.findings.wrong |= self._engine.audit(self._keys)


@contextmanager
def _staged(trial: Trial) -> Iterator[tuple[EngineProcess, _Rival]]:
    with Machine(SLOTS) as machine:
        node = machine.start_node(allow_cma=trial.path == "cma", **UNHURRIED)
        engine, rival = machine.start_engine(), _Rival(trial, machine.start_engine(layout=OTHER))
        wait_for("an engine to attach", partial(engine.put, trial.prompt(blocks=1)))
        yield engine, rival
        rival.audit()
        trial.count_leaks(node.leftovers)
        trial.findings.problems += node.breaches()


@table.add(BOTH_PATHS)
def room_moves_at_a_fence(trial: Trial) -> None:
    """A frozen server's slots go to another model after the fence, and then it writes to them."""
    server = trial.node()
    with _staged(trial) as (engine, rival):
        trial.inject(server, Rule(Fault.STALL, skip=2))
        engine.begin_load(keys := trial.prompt(server, blocks=SLOTS // 2), server.address)
        wait_for("a write to be held", lambda: engine.has_begun() and server.is_writing())
        server.freeze_in_write(Mishap.FREEZE_BEFORE_POST)
        require(rival.take_room() < 0.6, "slots that a peer may write went to another model")
        engine.end_load()
        trial.findings.wrong |= engine.audit(keys)
        rival.take_nearly_all()
        server.thaw()
        server.heal()
        wait_for("the server's writes to end", lambda: not server.is_writing())


@table.add(cases={"freezes": True, "killed": False})
def room_moves_as_an_engine(trial: Trial, case: bool) -> None:
    """What it holds goes to another model only once it has let go, or has died."""
    with _staged(trial) as (engine, rival):
        read, written = trial.prompt(), trial.prompt()
        engine.put(read)
        engine.begin_step(read, written)
        engine.freeze()
        require(0.4 < rival.take_room() <= 0.6, "the other model got the wrong share of the room")
        if case:
            engine.thaw()
            engine.finish_step()
            trial.findings.wrong |= engine.audit(read + written)
        else:
            engine.kill()
        rival.take_nearly_all()
