"""Where recurrent and convolution states are kept, and how the latest one is found.

A state cannot be cut back to an earlier token, so it is stored whole, as of the end of some block.
Its keys follow that block's as a branch of the prompt's chain, so it is evicted before the chain.
"""

import hashlib
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

from tiering import LoadResult, Reason, Tier
from tiering.hf.waits import Steps

# Part of the identity, and so of every key. Raise it if a state's keys or bytes change.
FORMAT = "1"


class States:
    def __init__(self, tier: Tier, blocks_per_state: int) -> None:
        self._tier, self._count = tier, blocks_per_state

    def keys(self, chain: list[bytes], blocks: int) -> list[bytes]:
        """All that is needed to continue after that many of a prompt's blocks."""
        indexes = range(self._count if blocks else 0)
        return [*chain[:blocks], *(_key(chain[blocks - 1], index) for index in indexes)]

    def latest_here(self, chain: list[bytes]) -> int:
        """After how many of a prompt's blocks this node can continue."""
        held = self._tier.match(chain)
        if not self._count:
            return held
        for blocks in range(held, 0, -1):
            is_likely = self._tier.match([self._last_key(chain, blocks)])
            if is_likely and self._tier.match(self.keys(chain, blocks)) == blocks + self._count:
                return blocks
        return 0

    def load(
        self,
        chain: list[bytes],
        peer: str | Sequence[str] | None,
        timeout_s: float | None,
        pins: ExitStack,
    ) -> Steps[LoadResult]:
        """Load a prompt's blocks, and then the latest state among them."""
        started_at = time.monotonic()
        limit_s = self._tier.settings.load_timeout_s if timeout_s is None else timeout_s

        def left_s() -> float:
            return max(started_at + limit_s - time.monotonic(), 0)

        def load(keys: list[bytes], timeout_s: float | None) -> Steps[LoadResult]:
            load = pins.enter_context(self._tier.load(keys, peer=peer, timeout_s=timeout_s))
            yield load, None
            return load.result()

        results = [first := (yield from load(chain, timeout_s))]
        chain = chain[: first.usable]
        if (here := self.latest_here(chain)) == len(chain) or not self._count:
            return first
        # A saved prompt ends at a state, so there is none here only if this one left it midway.
        results.append(last := (yield from load(self.keys(chain, len(chain)), left_s())))
        if last.reason not in (Reason.COMPLETE, Reason.TOO_SLOW, Reason.STALLED) and left_s():
            earlier = range(here + 1, len(chain))
            asked = [self._last_key(chain, blocks) for blocks in earlier]
            lookups = [self._tier.lookup(asked, each) for each in self._peers(peer) if asked]
            for lookup in lookups:
                yield lookup, left_s()
            answers = (lookup.result().hits for lookup in lookups if lookup.done())
            found = [n for hits in answers for n, hit in zip(earlier, hits, strict=True) if hit]
            if found:
                results.append((yield from load(self.keys(chain, max(found)), left_s())))
        return replace(
            first if last.reason == Reason.COMPLETE else last,
            requested=first.requested,
            fetched=sum(result.fetched for result in results),
            seconds=time.monotonic() - started_at,
        )

    def _peers(self, hinted: str | Sequence[str] | None) -> set[str]:
        """Whoever in the fleet had the prompt's blocks has a session by now."""
        known = []
        with suppress(ConnectionError):  # An attached tier's node is away.
            known = self._tier.status().peers if self._tier.settings.peers else []
        ready = {peer.address for peer in known if peer.state == "ready" and not peer.is_stock}
        return ready.union([hinted] if isinstance(hinted, str) else hinted or [])

    def _last_key(self, chain: list[bytes], blocks: int) -> bytes:
        return _key(chain[blocks - 1], self._count - 1)


def _key(parent: bytes, index: int) -> bytes:
    return hashlib.sha256(b"kvpeer state\0" + parent + index.to_bytes(8, "little")).digest()
