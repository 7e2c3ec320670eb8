"""What the loader needs from any way of finding peers."""

from collections.abc import Callable, Sequence
from typing import Protocol

from transports.members import Fleet

Reply = Callable[[list[str]], None]


class Discovery(Fleet, Protocol):
    """Names peers worth asking. Its answers are only hints: the holder confirms."""

    def candidates(self, keys: Sequence[bytes], reply: Reply) -> None:
        """Name the peers to ask about a prompt's keys, best first and never this node.

        Never blocks. `reply` is called exactly once, at once or from any thread, within about
        100 ms whatever the directory does.
        """

    def refusals(self) -> dict[str, str]:
        """Always empty. Goes once `kvpeer.members` no longer forwards it."""
        return {}

    def stored(self, keys: Sequence[bytes]) -> None:
        """This node now holds these. Cheap enough to call under the pool's lock."""

    def evicted(self, keys: Sequence[bytes]) -> None:
        """This node no longer holds these. Cheap enough to call under the pool's lock."""

    def close(self) -> None: ...
