"""One model on this node, as the protocol sees it.

Inside a node each key begins with its model's id, so that models can share an index and can never
be given each other's blocks. A session is about one model, so on the wire the id is left off.
"""

from array import array
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from p2p.core.layout import NO_MODEL, Layout

if TYPE_CHECKING:
    from p2p.core.effects import Find
    from p2p.core.requests import Claim, Fetch
    from p2p.core.session.session import Session


class PoolOwner(Protocol):
    """Holds one model's blocks. It is called on the driver's thread, and must not wait."""

    # The checksum kept for each slot, if any are. The owner clears it when the slot is refilled.
    sums: "array[int] | None" = None

    @property
    def layout(self) -> Layout: ...

    def find(self, request: "Find") -> None: ...

    def recheck(self, keys: list[bytes]) -> None:
        """A peer found these damaged. Stop serving those that no longer match their kept sums."""
        return

    def origins(self, slots: Sequence[int]) -> bytes:
        """What travels with these pinned blocks: `ORIGIN_BYTES` for each, or nothing."""
        return b""

    def set_origins(self, slots: Sequence[int], origins: bytes) -> None:
        """They have come with the blocks that a fetch has put in these slots."""
        return

    def accept_push(self, claim: "Claim", keys: list[bytes]) -> "Fetch | None":
        """Slots for a pushed hand-off, or None to refuse it."""
        return None


class KeySpace:
    """It sees the whole pool at its own stride: slot `i` is at `i * block_bytes`."""

    def __init__(self, owner: PoolOwner, block_bytes: int, num_slots: int, prefix: bytes) -> None:
        """An engine's own pool holds only one model, and its keys have no `prefix`."""
        self.owner, self.prefix = owner, prefix
        self.block_bytes, self.num_slots = block_bytes, num_slots
        self.sessions: dict[str, Session] = {}  # By each of their peers' names.

    @property
    def layout(self) -> Layout:
        return self.owner.layout

    def inward(self, keys: Sequence[bytes]) -> list[bytes]:
        prefix = self.prefix
        return [prefix + key for key in keys] if prefix else list(keys)

    def outward(self, keys: Sequence[bytes]) -> list[bytes]:
        start = len(self.prefix)
        return [key[start:] for key in keys] if start else list(keys)

    def with_id(self, keys: Sequence[bytes]) -> Sequence[bytes]:
        """Our keys as a directory and a listing have them, which is always with the id."""
        if self.prefix:
            return keys
        id = self.layout.id
        return [id + key for key in keys]


class NoBlocks(PoolOwner):
    """Every node has this, so that one with no model yet can be asked how it is, and tested."""

    @property
    def layout(self) -> Layout:
        return NO_MODEL

    def find(self, request: "Find") -> None:
        request.reply([None] * len(request.keys), None)
