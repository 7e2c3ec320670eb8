"""Engines that are attached to their host's node, and what happens when either side fails."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from kvpeer.lab.chaos.machine import Machine
from kvpeer.lab.chaos.scenario import Table
from kvpeer.lab.chaos.trial import Trial
from kvpeer.lab.checks import require, wait_for
from tiering import Reason

table = Table()

SLOTS, BLOCKS = 64, 16
GIL_S = 5


class _Stage:
    """A node, an engine that is to suffer half-way through a step, and its neighbour."""

    def __init__(self, trial: Trial, machine: Machine) -> None:
        self._trial, self.machine = trial, machine
        self.node = machine.start_node()
        self.engine, self.neighbour = machine.start_engine("group"), machine.start_engine()
        self._keys: list[bytes] = []
        self.stored, self.unfinished = self.prompt(), self.prompt()
        for engine in (self.engine, self.neighbour):
            wait_for("an engine to attach", partial(engine.put, self.stored))
        self.engine.begin_step(self.stored, self.unfinished)

    def prompt(self, blocks: int = BLOCKS) -> list[bytes]:
        self._keys += (keys := self._trial.prompt(blocks=blocks))
        return keys

    def room(self) -> int:
        """Fill every slot that the neighbour can have."""
        return self.neighbour.put(self.prompt(SLOTS))

    def audit(self) -> None:
        self._trial.findings.wrong |= self.neighbour.audit(self._keys)

    def slots_come_back(self) -> None:
        started_at = time.monotonic()
        self._trial.count_leaks(self.node.leftovers)
        self._trial.findings.note_slots_back(started_at)
        self.audit()


@contextmanager
def _staged(trial: Trial) -> Iterator[_Stage]:
    with Machine(SLOTS) as machine:
        yield (stage := _Stage(trial, machine))
        stage.slots_come_back()
        require(stage.room() == SLOTS, "the node has lost slots")
        trial.findings.problems += stage.node.breaches() + stage.neighbour.breaches()


@table.add()
def attached_engine_killed(trial: Trial) -> None:
    """Its stored blocks stay, and what it had half filled is never served."""
    with _staged(trial) as stage:
        stage.engine.kill()
        stage.slots_come_back()
        require(stage.neighbour.match(stage.stored) == BLOCKS, "its blocks were lost")
        require(not stage.neighbour.match(stage.unfinished), "a half-filled block is served")


@table.add(cases={"freezes": True, "talks-nonsense": False})
def attached_engine(trial: Trial, case: bool) -> None:
    """Its slots stay out of use while it may write, and its neighbour carries on."""
    with _staged(trial) as stage:
        if case:
            stage.engine.freeze()
        else:
            stage.engine.talk_nonsense()
        time.sleep(1.5)  # Two stall timeouts, after which nothing may have been freed.
        require(stage.room() == SLOTS - 2 * BLOCKS, "what it holds was given to its neighbour")
        stage.engine.thaw()
        stage.engine.finish_step()


@table.add()
def attached_worker_outlives_its_engine(trial: Trial) -> None:
    """A frozen worker wakes after its scheduler has died, and writes what it was told to."""
    with _staged(trial) as stage:
        worker, slots = stage.machine.start_worker("group"), stage.engine.slots_being_filled()
        wait_for("the worker to attach", worker.is_attached)
        worker.freeze()
        stage.engine.kill()
        wait_for("the node to notice", lambda: stage.node.engines() == 1)
        require(stage.room() == SLOTS - 2 * BLOCKS, "its slots were given to the neighbour")
        worker.thaw()
        worker.scribble(slots)
        worker.kill()


@table.add(cases={"killed": True, "freezes": False})
def host_node(trial: Trial, case: bool) -> None:
    """Engines recompute, and then attach again. An old slot never reaches a new node's block."""
    with _staged(trial) as stage:
        if case:
            stage.node.kill()
        else:
            stage.node.freeze()
        failed_at = time.monotonic()
        reason = stage.neighbour.load(stage.stored)
        trial.findings.fallback_s = time.monotonic() - failed_at
        require(reason in (Reason.UNREACHABLE, Reason.STALLED), f"a load ended with {reason}")
        require(stage.room() == 0, "a node that is away stored blocks")
        if case:
            stage.node = stage.machine.start_node()
        else:
            stage.node.thaw()
        wait_for("the neighbour to attach again", stage.room)
        stage.engine.finish_step()
        stage.audit()
        wait_for("the engine to attach again", lambda: stage.engine.put(stage.stored))


@table.add()
def attached_engine_holds_its_gil(trial: Trial) -> None:
    """Every load from its node completes meanwhile, with the default timeouts."""
    client, loads = trial.node(default_timeouts=True), 0
    with _staged(trial) as stage:
        address, engine = stage.node.address(), stage.engine.child
        engine.begin("hold_the_gil", GIL_S)
        while not engine.has_answer():
            trial.completes(client, client.load(stage.stored, [address]))
            client.clear()
            loads += 1
        engine.finish()
        stage.engine.finish_step()
    trial.findings.figures["loads"] = loads
