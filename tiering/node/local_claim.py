"""A hand-off whose producer shares the consumer's pool, so there is only waiting to do."""

from collections.abc import Iterable

from p2p.interface import Cause, Claim
from tiering.loading.job import Job, JobState
from tiering.node.peering import Peering
from tiering.store.pool import Pool


class LocalClaim:
    session = None

    def __init__(self, job: Job, claim: Claim, peering: Peering, pool: Pool) -> None:
        self._job, self._id, self._pool = job, claim.offer, pool
        self._offers, self._soon = peering.core.offers, peering.context.soon
        self._missing: set[bytes] = set()

    def start(self) -> None:
        self._offers.claim(self._id, self)
        self._job.result.then(lambda _: self._offers.unclaim(self._id, self))
        self._review()

    def offered(self, keys: Iterable[bytes] | None) -> None:
        self._missing.difference_update(keys or ())
        if keys is None or not self._missing:
            self._soon(self._review)

    def renamed(self, id: str) -> None:
        self._id = id

    def _review(self) -> None:
        if self._job.state is not JobState.QUEUED:
            return
        keys = self._job.request.distinct
        slots = self._pool.find(keys)
        self._missing = {key for key, slot in zip(keys, slots, strict=True) if slot is None}
        if not self._missing:
            self._job.run()
        elif ending := self._offers.ending(self._id):
            self._job.end(Cause(ending, "its producer, on this node, offered no more"))
