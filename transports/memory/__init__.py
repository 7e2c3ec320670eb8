"""Both planes inside one process, with no threads and no clock, for tests and simulation."""

from transports.memory.link import MemoryLink
from transports.memory.network import MemoryNetwork
from transports.memory.ordered import MemoryOrderedTransport
from transports.memory.steps import Step
from transports.memory.transport import MemoryTransport

__all__ = ["MemoryLink", "MemoryNetwork", "MemoryOrderedTransport", "MemoryTransport", "Step"]
