"""The contract of a two-sided data plane, where nothing lands until the target asks for it.

Writes and receives carry no names. The n-th write to a target pairs with that target's n-th
receive from this source, and the two must have the same number of blocks. So a transfer that
nobody wants any more must still be received, in its turn, or every later one gets the wrong bytes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from transports.data import DataTransport, Endpoint


@dataclass(frozen=True, slots=True)
class Receive:
    """Take the source's next write, of `count` blocks, into `slots`.

    With no slots it drains into bounded scratch, and needs no pool space whatever `count` is.
    """

    id: int
    source: Endpoint
    count: int
    slots: Sequence[int] | None


@runtime_checkable
class OrderedTransport(DataTransport, Protocol):
    """A `DataTransport` whose receiver picks the slots. It differs in these ways:

    - `Write.destinations` is ignored, and may be empty.
    - A write's DONE says that its blocks have left. Only the receive's DONE says they are visible.
    - An operation that fails, is refused or is fenced by `fence_writes` breaks the pairing. All
      pending and later operations with that peer then fail at once. Other peers carry on.
    - `fence_window` ends every pending receive into slots as BROKEN. They keep their place in
      the order and drain into scratch, so the pairing survives.
    - Once a receive has ended, in whichever way, it never changes the pool again.
    """

    def receive(self, receive: Receive) -> None:
        """Post a receive. Its one ending comes from `poll`, with `receive.id` as the `write_id`.

        The caller keeps the ids of writes and receives distinct.
        """
