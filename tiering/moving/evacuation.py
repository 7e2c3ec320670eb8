"""Giving a node's blocks to its peers before it stops."""

from collections.abc import Callable

from p2p import Layout
from p2p.interface import Entry
from tiering.moving.mover import Moved, Mover, Page
from tiering.service import Service

# It has a deadline, so it yields less than other copies do.
BUSY_SHARE = 0.5
MEETING_STALLS = 2  # A handshake and an answer. A member that is frozen costs this once.


def evacuate(
    service: Service, layout: Layout, ranked: Callable[[], list[Entry]], timeout_s: float
) -> Moved:
    """From now on the node takes no other's blocks, and it serves its own until it is closed."""
    service.is_evacuating, moved = True, Moved()
    members = [name for name in service.discovery.members() if not service.node.is_self(name)]
    if not (timeout_s and members):
        return moved
    mover = Mover(service, layout, timeout_s, evacuation=True)
    mover.busy_share, entries = BUSY_SHARE, ranked()
    moved.listed = len(entries)
    if not entries:
        return moved
    receivers = mover.meet(members, MEETING_STALLS * service.context.settings.stall_timeout_s)
    for start in range(0, len(entries), mover.piece_blocks):
        if mover.is_late or not receivers.room:
            break
        piece = entries[start : start + mover.piece_blocks]
        mover.give(Page(service.context.address, piece, len(entries)), receivers, moved)
    mover.conclude(moved, receivers)
    return moved
