"""A fixed list of peers, all of whom are asked."""

from collections.abc import Sequence

from p2p.discovery.contract import Discovery, Reply


class StaticDiscovery(Discovery):
    def __init__(self, members: Sequence[str]) -> None:
        self._members = list(members)

    def candidates(self, keys: Sequence[bytes], reply: Reply) -> None:
        reply(self.members())

    def members(self) -> list[str]:
        return list(self._members)

    def roster(self) -> list[str]:
        return self.members()

    def stored(self, keys: Sequence[bytes]) -> None:
        """Nobody needs to be told: the peers ask."""

    def evicted(self, keys: Sequence[bytes]) -> None:
        """Nobody needs to be told: the peers ask."""

    def close(self) -> None:
        """A list holds no resources."""
