"""Which peers' hints are good enough to promise their blocks without asking first.

Asking costs a request one engine step, and the server a second pass over the keys. A promise that
is not kept costs a slot, which the recomputed block would have taken anyway.
"""

from tiering.policy import MAX_PEERS_REMEMBERED

TRUSTED_SHARE = 0.9


class Hints:
    def __init__(self, may_trust: bool) -> None:
        self._may_trust = may_trust
        self._trusted: dict[str, None] = {}

    def is_trusted(self, peer: str | None) -> bool:
        return peer in self._trusted

    def note(self, peer: str, held: int, wanted: int) -> None:
        """A peer is trusted for as long as its last hint was nearly all true."""
        self._trusted.pop(peer, None)
        if self._may_trust and held >= TRUSTED_SHARE * wanted:
            self._trusted[peer] = None
            if len(self._trusted) > MAX_PEERS_REMEMBERED:
                del self._trusted[next(iter(self._trusted))]
