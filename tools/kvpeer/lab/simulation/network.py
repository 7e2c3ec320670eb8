"""When the network's steps happen: after a delay, and never across a freeze or a partition."""

import random
from dataclasses import dataclass
from functools import partial

from kvpeer.lab.memory import MemoryLink, MemoryNetwork, Step
from kvpeer.lab.simulation.timeline import Action, Timeline


@dataclass(frozen=True)
class Wires:
    frame_s: float = 0.001
    block_s: float = 0.001
    jitter: float = 0.0  # Every delay is off by up to this share of itself.
    writes_need_target: bool = False  # As on TCP. With CMA or RDMA a frozen node is written to.
    is_ordered: bool = False  # Every write needs a receive, as on `torch.distributed`.
    hosts: int = 0  # With any, writes have tickets, and go between hosts as over TCP.
    line_s: float = 0.0  # What each line that a driver runs costs its node.


@dataclass(eq=False)
class Place:
    """One run of a node, as the network sees it."""

    name: str
    is_frozen: bool = False


class Network:
    def __init__(self, timeline: Timeline, wires: Wires, dice: random.Random) -> None:
        self.memory = MemoryNetwork(self._schedule)
        self.places: dict[object, Place] = {}  # By link and by transport.
        self.wires = wires
        self._timeline, self._dice = timeline, dice
        self._partitions: set[frozenset[str]] = set()
        self._held: list[Step] = []

    def after_about(self, delay_s: float, action: Action) -> None:
        spread = self.wires.jitter * (2 * self._dice.random() - 1)
        self._timeline.after(delay_s * (1 + spread), action)

    def is_parted(self, a: str, b: str) -> bool:
        return frozenset((a, b)) in self._partitions

    def partition(self, a: str, b: str) -> None:
        """Nothing gets through, and neither side is told. Healing delivers what was sent."""
        self._timeline.note(a, "is parted from", b)
        self._partitions.add(frozenset((a, b)))

    def heal(self, a: str, b: str) -> None:
        if self.is_parted(a, b):
            self._timeline.note(a, "is joined to", b)
            self._partitions.remove(frozenset((a, b)))
            self.retry_held()

    def cut(self, a: str, b: str) -> None:
        """The control connections break, with the frames on them. Writes go on."""
        self._timeline.note(a, "has its connections cut with", b)
        self.memory.cut(address_of(a), address_of(b))

    def retry_held(self) -> None:
        held, self._held = self._held, []
        for step in held:
            self._schedule(step)

    def _schedule(self, step: Step) -> None:
        is_frame = isinstance(step.owner, MemoryLink)
        delay_s = self.wires.frame_s if is_frame else self.wires.block_s / 2  # Read, then land.
        self.after_about(delay_s, partial(self._take, step, is_frame))

    def _take(self, step: Step, is_frame: bool) -> None:
        sender, target = self.places[step.owner], self.places.get(step.target)
        is_held = sender.is_frozen
        if target and not is_held:
            is_unread = target.is_frozen and self.wires.writes_need_target and not is_frame
            is_held = is_unread or self.is_parted(sender.name, target.name)
        if is_held:
            self._held.append(step)
        else:
            step()


def address_of(name: str) -> str:
    return f"{name}:1"


def alias_of(name: str) -> str:
    """A second way to dial a node, which it does not call itself."""
    return f"{name}.alias:1"
