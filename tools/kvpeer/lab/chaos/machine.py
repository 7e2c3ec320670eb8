"""The harness's hold on a host's node, and on the processes that attach to it."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Self, TypeVar

from kvpeer.lab.chaos.attached import AttachedEngine, Node, Worker
from kvpeer.lab.chaos.blocks import BLOCK_BYTES, LAYOUT
from kvpeer.lab.chaos.process import Process
from tiering import Layout

if TYPE_CHECKING:
    _Node = Node
    _AttachedEngine = AttachedEngine
    _Worker = Worker
else:
    _Node = _AttachedEngine = _Worker = object

P = TypeVar("P", bound=Process)


class NodeProcess(Process, _Node):
    pass


class EngineProcess(Process, _AttachedEngine):
    pass


class WorkerProcess(Process, _Worker):
    pass


class Machine:
    """Its socket and its disk are in a folder that goes when it does."""

    def __init__(self, slots: int, disk_slots: int = 0) -> None:
        self._folder = TemporaryDirectory()
        self._socket = Path(self._folder.name, "node")
        self._slots = slots
        self._settings: dict[str, object] = {}
        if disk_slots:
            disk = Path(self._folder.name, "disk")
            self._settings |= {"disk": disk, "disk_capacity": disk_slots * BLOCK_BYTES}
        self._processes: list[Process] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for process in self._processes:
            process.kill()
        self._folder.cleanup()

    def start_node(self, **settings: object) -> NodeProcess:
        """A later one has the address, the disk and the settings of those before it."""
        self._settings |= settings
        node = self._own(NodeProcess(Node, self._socket, self._slots, self._settings))
        self._settings["listen"] = node.address()
        return node

    def start_engine(self, group: str = "", layout: Layout = LAYOUT) -> EngineProcess:
        return self._own(EngineProcess(AttachedEngine, self._socket, group, layout))

    def start_worker(self, group: str) -> WorkerProcess:
        return self._own(WorkerProcess(Worker, self._socket, group))

    def _own(self, process: P) -> P:
        # A dead one has descriptors for as long as it is referred to.
        self._processes = [*(other for other in self._processes if other.is_alive), process]
        return process
