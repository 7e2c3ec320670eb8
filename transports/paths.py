"""The contract of a data plane that has several paths, and the rule that picks one for a pair.

Over TCP a block lands only where its receiver `expect`s it, and `revoke` is the whole fence. A
*direct* path, within a host or over RDMA, writes through a window instead.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from transports.data import DataTransport, Path, Reach

if TYPE_CHECKING:
    from transports.admission import Admission

UNPROBED = "RDMA has not yet carried a probe"


@dataclass(frozen=True, slots=True)
class Expect:
    """Let writes that show `ticket` fill these slots, each once."""

    ticket: str
    slots: Sequence[int]
    block_len: int
    # It may be told of blocks while they are in the core's cache, by their start and count.
    landed: Callable[[int, int], None] = lambda start, count: None


@runtime_checkable
class TicketedTransport(DataTransport, Protocol):
    """A `DataTransport` that may send a write over TCP, if the write has a `ticket`."""

    def listen(self, address: str, admission: "Admission") -> Reach:
        """Open the port of the node named `address`, after `start`."""

    def expect(self, expect: Expect) -> None: ...

    def revoke(self, ticket: str) -> None:
        """On return, nothing that came over TCP with this ticket can change the pool."""


def best_path(client: Reach, server: Reach) -> Path:
    if client.host and client.host == server.host:
        return Path("cma", "the two share a host")
    if client.no_rdma:
        return Path("tcp", f"the receiver has no RDMA: {client.no_rdma}")
    if server.no_rdma:
        return Path("tcp", f"the sender has no RDMA: {server.no_rdma}")
    return Path("rdma", "both have RDMA")
