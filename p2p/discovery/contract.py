"""What the loader needs from any way of finding peers."""

from collections.abc import Callable, Sequence
from typing import Protocol

from transports.members import Fleet

Reply = Callable[[list[str]], None]


class Discovery(Fleet, Protocol):
    """Names peers worth asking. Its answers are only hints: the holder confirms.

    By default every member is asked, so nobody needs to be told what this node holds.
    """

    def candidates(self, keys: Sequence[bytes], reply: Reply) -> None:
        """Name the peers to ask about a prompt's keys, best first and never this node.

        Never blocks. `reply` is called exactly once, at once or from any thread, within about
        100 ms whatever the directory does.
        """
        reply(self.members())

    def stored(self, keys: Sequence[bytes]) -> None:
        """This node now holds these. Cheap enough to call under the pool's lock."""
        return

    def evicted(self, keys: Sequence[bytes]) -> None:
        """This node no longer holds these. Cheap enough to call under the pool's lock."""
        return

    def close(self) -> None:
        """Stop any threads, and leave the fleet."""
        return


class StaticDiscovery(Discovery):
    def __init__(self, members: Sequence[str]) -> None:
        self._members = list(members)

    def members(self) -> list[str]:
        return list(self._members)

    def roster(self) -> list[str]:
        return self.members()
