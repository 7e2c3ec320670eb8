"""Giving a node's blocks to its peers before it stops."""

from collections.abc import Callable, Sequence

from p2p.interface import Entry, KeySpace
from tiering.moving.mover import Moved, Mover, Page, in_pieces
from tiering.node.peering import Peering
from tiering.store.ranking import of_models

# It has a deadline, so it yields less than other copies do.
BUSY_SHARE = 0.5
MEETING_STALLS = 2  # A handshake and an answer. A member that is frozen costs this once.


def evacuate(
    peering: Peering,
    spaces: Sequence[KeySpace],
    ranked: Callable[[], list[Entry]],
    timeout_s: float,
) -> Moved:
    """From now on the node takes no other's blocks, and it serves its own until it is closed."""
    peering.is_evacuating, moved = True, Moved()
    members = [name for name in peering.discovery.members() if not peering.core.is_self(name)]
    if not (timeout_s and members and spaces):
        return moved
    mover = Mover(peering, spaces, timeout_s, evacuation=True)
    mover.busy_share, entries = BUSY_SHARE, of_models([*mover.spaces], ranked())
    moved.listed = len(entries)
    if not entries:
        return moved
    receivers = mover.meet(members, MEETING_STALLS * peering.context.settings.stall_timeout_s)
    for piece in in_pieces(entries, mover.size_of):
        if mover.is_late or not receivers.room:
            break
        mover.give(Page(peering.context.address, piece, len(entries)), receivers, moved)
    mover.conclude(moved, receivers)
    return moved
