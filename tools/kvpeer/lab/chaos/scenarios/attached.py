"""Engines that are attached to their host's node, and what happens when either side fails."""

import ctypes
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from kvpeer.child import Child
from kvpeer.contents import block_for
from kvpeer.lab.chaos.blocks import BLOCK_BYTES, store, wrong_bytes
from kvpeer.lab.chaos.peer import ENVIRONMENT, wait_for
from kvpeer.lab.chaos.scenario import Table
from kvpeer.lab.chaos.trial import LAYOUT, Trial, require
from tiering import Reason
from tiering.host import messages
from tiering.host.attached import AttachedTier
from tiering.host.attachment import Attachment, View
from tiering.host.node import HostNode

table = Table()

SLOTS, BLOCKS = 64, 16
GIL_S = 5


class Node:
    def __init__(self, path: Path) -> None:
        self._node = HostNode(path, SLOTS * BLOCK_BYTES, LAYOUT)
        self._node.start()

    def address(self) -> str:
        return self._node.tier.address

    def engines(self) -> int | None:
        return self._node.status().engines

    def leftovers(self) -> dict[str, int]:
        status = self._node.status()
        counts = {"pinned": status.pool.pinned, **status.tables}
        return {name: count for name, count in counts.items() if count}


class Engine:
    def __init__(self, path: Path, group: str = "") -> None:
        self._tier = AttachedTier(LAYOUT, path, group)

    def put(self, keys: list[bytes]) -> int:
        return store(self._tier, keys)

    def match(self, keys: list[bytes]) -> int:
        return self._tier.match(keys)

    def wrong(self, keys: list[bytes]) -> dict[bytes, int]:
        return wrong_bytes(self._tier, keys)

    def load(self, keys: list[bytes]) -> Reason:
        with self._tier.load(keys) as load:
            return load.result().reason

    def begin(self, read: list[bytes], keys: list[bytes]) -> None:
        """Pin some blocks, and fill half of the slots for others."""
        self._keys, self._blocks = keys, self._tier.get(read)
        self._reservation = self._tier.reserve(keys)
        self._write(range(len(keys) // 2))

    def finish(self) -> None:
        with self._blocks, self._reservation:
            self._write(range(len(self._keys) // 2, len(self._keys)))

    def talk_nonsense(self) -> None:
        assert self._tier.attachment.connection
        self._tier.attachment.connection.call(messages.Commit(0, 999, [b"key"], [None], [0]))

    def hold_the_gil(self) -> None:
        ctypes.PyDLL(None).sleep(GIL_S)

    def _write(self, indexes: range) -> None:
        for index in indexes:
            slot = self._reservation.slots[index]
            self._tier.memory[slot] = block_for(self._keys[index], BLOCK_BYTES)


class Worker:
    """It holds nothing, but could write to any slot that its group's engine was given."""

    def __init__(self, path: Path, group: str) -> None:
        hello = messages.Hello(messages.VERSION, LAYOUT, group, is_worker=True)
        self._view = view = View(BLOCK_BYTES)
        self._attachment = Attachment(path, hello, view.map, view.unmap)

    def is_attached(self) -> bool:
        return self._attachment.connection is not None

    def scribble(self, slots: list[int]) -> None:
        self._view.memory[slots] = 0xEE


class Host:
    """A node, an engine that is to suffer, and its neighbour."""

    def __init__(self, trial: Trial, stack: ExitStack) -> None:
        self._trial, self._stack = trial, stack
        self.path = Path(stack.enter_context(TemporaryDirectory()), "node")
        self.node = self.start(Node)
        self.node.call("address")
        self.engine, self.neighbour = self.start(Engine, "group"), self.start(Engine)
        self.keys: list[bytes] = []
        self.stored, self.unfinished = self.prompt(), self.prompt()
        for engine in (self.engine, self.neighbour):
            wait_for("an engine to attach", partial(engine.call, "put", self.stored))
        self.engine.call("begin", self.stored, self.unfinished)

    def start(self, kind: type, *arguments: object) -> Child:
        return self._stack.enter_context(
            Child(kind, self.path, *arguments, environment=ENVIRONMENT)
        )

    def prompt(self, blocks: int = BLOCKS) -> list[bytes]:
        self.keys += (keys := self._trial.prompt(blocks=blocks))
        return keys

    def room(self) -> int:
        """Fill every slot that the neighbour can have."""
        return int(self.neighbour.call("put", self.prompt(SLOTS)))

    def audit(self) -> None:
        self._trial.findings.wrong |= self.neighbour.call("wrong", self.keys)

    def slots_come_back(self) -> None:
        started_at = time.monotonic()
        self._trial.count_leaks(lambda: self.node.call("leftovers"))
        self._trial.findings.slots_back_s = time.monotonic() - started_at
        self.audit()


@contextmanager
def _host(trial: Trial) -> Iterator[Host]:
    with ExitStack() as stack:
        yield (host := Host(trial, stack))
        host.slots_come_back()
        require(host.room() == SLOTS, "the node has lost slots")


@table.add()
def attached_engine_killed(trial: Trial) -> None:
    """Its stored blocks stay, and what it had half filled is never served."""
    with _host(trial) as host:
        host.engine.kill()
        host.slots_come_back()
        require(host.neighbour.call("match", host.stored) == BLOCKS, "its blocks were lost")
        require(not host.neighbour.call("match", host.unfinished), "a half-filled block is served")


@table.add(cases={"freezes": True, "talks-nonsense": False})
def attached_engine(trial: Trial, case: bool) -> None:
    """Its slots stay out of use while it may write, and its neighbour carries on."""
    with _host(trial) as host:
        host.engine.freeze() if case else host.engine.call("talk_nonsense")
        time.sleep(1.5)  # Two stall timeouts, after which nothing may have been freed.
        require(host.room() == SLOTS - 2 * BLOCKS, "what it holds was given to its neighbour")
        host.engine.thaw()
        host.engine.call("finish")


@table.add()
def attached_worker_outlives_its_engine(trial: Trial) -> None:
    """A frozen worker wakes after its scheduler has died, and writes what it was told to."""
    with _host(trial) as host:
        worker = host.start(Worker, "group")
        wait_for("the worker to attach", lambda: worker.call("is_attached"))
        worker.freeze()
        host.engine.kill()
        wait_for("the node to notice", lambda: host.node.call("engines") == 1)
        require(host.room() == SLOTS - 2 * BLOCKS, "its slots were given to the neighbour")
        worker.thaw()
        worker.call("scribble", list(range(BLOCKS, 2 * BLOCKS)))
        worker.kill()


@table.add(cases={"killed": True, "freezes": False})
def host_node(trial: Trial, case: bool) -> None:
    """Engines recompute, and then attach again. An old slot never reaches a new node's block."""
    with _host(trial) as host:
        host.node.kill() if case else host.node.freeze()
        failed_at = time.monotonic()
        reason = host.neighbour.call("load", host.stored)
        trial.findings.fallback_s = time.monotonic() - failed_at
        require(reason in (Reason.UNREACHABLE, Reason.STALLED), f"a load ended with {reason}")
        require(host.room() == 0, "a node that is away stored blocks")
        if case:
            host.node = host.start(Node)
        else:
            host.node.thaw()
        wait_for("the neighbour to attach again", host.room)
        host.engine.call("finish")
        host.audit()
        wait_for("the engine to attach again", lambda: host.engine.call("put", host.stored))


@table.add()
def attached_engine_holds_its_gil(trial: Trial) -> None:
    """Every load from its node completes meanwhile, with the default timeouts."""
    client, loads = trial.node(hurried=True), 0
    with _host(trial) as host:
        address = host.node.call("address")
        host.engine.begin("hold_the_gil")
        while not host.engine.has_answer():
            trial.completes(client, client.load(host.stored, [address]))
            client.clear()
            loads += 1
        host.engine.finish()
        host.engine.call("finish")
    trial.findings.figures["loads"] = loads
