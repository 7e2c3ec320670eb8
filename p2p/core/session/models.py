"""The models that a node can talk about, and which of them a peer means."""

from collections import OrderedDict
from itertools import islice

from p2p.core.keyspace import KeySpace, NoBlocks
from p2p.core.layout import NO_MODEL, Layout
from p2p.core.messages import Connect

# A layout that is not exactly one of ours is compared with this many, at up to 50 us each.
MAX_COMPARED = 16


class ServedModels:
    def __init__(self) -> None:
        self._by_prefix: OrderedDict[bytes, KeySpace] = OrderedDict()  # The latest engine's first.
        self._blank = KeySpace(NoBlocks(), NO_MODEL.block_bytes, 1, b"")

    @property
    def latest(self) -> KeySpace:
        return next(iter(self._by_prefix.values()), self._blank)

    def all(self) -> list[KeySpace]:
        return list(self._by_prefix.values())

    def add(self, space: KeySpace, is_latest: bool) -> None:
        self._by_prefix[space.prefix] = space
        if is_latest:
            self._by_prefix.move_to_end(space.prefix, last=False)

    def remove(self, space: KeySpace) -> None:
        self._by_prefix.pop(space.prefix, None)

    def meant_by(self, sender: str, connect: Connect) -> KeySpace | None:
        theirs = connect.layout
        if theirs == NO_MODEL:
            return self._blank
        if connect.kvpeer and (exact := self._by_prefix.get(theirs.id)):
            return exact
        for space in islice(self._by_prefix.values(), MAX_COMPARED):
            if not differences(space, connect) and not _is_spoken_for(space, sender, connect):
                return space
        return None

    def nearest(self, theirs: Layout) -> Layout:
        return theirs.nearest(s.layout for s in islice(self._by_prefix.values(), MAX_COMPARED))


def differences(space: KeySpace, connect: Connect) -> dict[str, tuple[object, object]]:
    ours = space.layout
    return (ours if connect.kvpeer else ours.for_stock()).differences(connect.layout)


def _is_spoken_for(space: KeySpace, sender: str, connect: Connect) -> bool:
    """Two of a peer's models may both match a vague layout. They would put each other out."""
    session, new = space.sessions.get(sender), connect.kvpeer
    if not (session and session.theirs and session.hello and new):
        return False
    is_same_run = session.hello.incarnation == new.incarnation
    return is_same_run and session.theirs.layout.id != connect.layout.id
