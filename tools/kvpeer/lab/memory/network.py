"""The world that in-memory links and transports share."""

import itertools
from collections.abc import Callable, Sequence

from kvpeer.lab.memory.link import MemoryLink
from kvpeer.lab.memory.ordered import MemoryOrderedTransport
from kvpeer.lab.memory.steps import Step, Steps
from kvpeer.lab.memory.ticketed import MemoryTicketedTransport
from kvpeer.lab.memory.transport import MemoryTransport


class MemoryNetwork:
    """`schedule(step)` arranges for `step()` to be called, in any order. The default is at once."""

    def __init__(self, schedule: Callable[[Step], object] | None = None) -> None:
        self._steps = Steps(schedule)
        self._links: dict[str, MemoryLink] = {}
        self._transports: dict[bytes, MemoryTransport] = {}
        self._serials = itertools.count()

    def link(self, address: str, aliases: Sequence[str] = ()) -> MemoryLink:
        """A link that advertises `address`, and can also be dialled by its `aliases`."""
        return MemoryLink(self._steps, self._links, address, aliases)

    def transport(self, pool: memoryview, block_len: int) -> MemoryTransport:
        return MemoryTransport(self._steps, self._transports, self._new_name(), pool, block_len)

    def ticketed_transport(self, pool: memoryview, block_len: int) -> MemoryTicketedTransport:
        name = self._new_name()
        return MemoryTicketedTransport(self._steps, self._transports, name, pool, block_len)

    def ordered_transport(self, pool: memoryview, block_len: int) -> MemoryOrderedTransport:
        name = self._new_name()
        return MemoryOrderedTransport(self._steps, self._transports, name, pool, block_len)

    def cut(self, a: str, b: str) -> None:
        """Break the connections between two nodes, losing the frames on them. Both may redial."""
        with self._steps.lock:
            first, second = self._links.get(a), self._links.get(b)
            if first is not None and second is not None:
                first.lose_connections_to(second)
                second.lose_connections_to(first)

    def _new_name(self) -> bytes:
        return b"memory-%d" % next(self._serials)
