"""Both planes inside one process, with no threads and no clock, for tests and simulation."""

from kvpeer.lab.memory.link import MemoryLink
from kvpeer.lab.memory.network import MemoryNetwork
from kvpeer.lab.memory.ordered import MemoryOrderedTransport
from kvpeer.lab.memory.steps import Step
from kvpeer.lab.memory.transport import MemoryTransport

__all__ = ["MemoryLink", "MemoryNetwork", "MemoryOrderedTransport", "MemoryTransport", "Step"]
