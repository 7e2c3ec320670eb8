"""What the loader needs from any way of finding peers."""

from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

Reply = Callable[[list[str]], None]


class Discovery(Protocol):
    """Names peers worth asking. Its answers are only hints: the holder confirms."""

    def candidates(self, keys: Sequence[bytes], reply: Reply) -> None:
        """Name the peers to ask about a prompt's keys, best first and never this node.

        Never blocks. `reply` is called exactly once, at once or from any thread, within about
        100 ms whatever the directory does.
        """

    def members(self) -> list[str]:
        """The peers known now. Never blocks."""

    def stored(self, keys: Sequence[bytes]) -> None:
        """This node now holds these. Cheap enough to call under the pool's lock."""

    def evicted(self, keys: Sequence[bytes]) -> None:
        """This node no longer holds these. Cheap enough to call under the pool's lock."""

    def close(self) -> None: ...


@runtime_checkable
class Selective(Protocol):
    """A discovery that leaves out peers whose handshake would be refused."""

    def refusals(self) -> dict[str, str]:
        """Those left out lately, each with the reason. Never blocks."""


@runtime_checkable
class Vouching(Protocol):
    """A discovery whose `members` are not all who belong to the fleet."""

    def vouched_for(self, name: str) -> list[str]:
        """Other members that a node called `name` may be. This may wait."""
