"""A load and an offer in this process, as their callers hold them."""

from functools import partial
from typing import TYPE_CHECKING

from p2p.interface import CANCELLED
from tiering.loading.job import Job
from tiering.node.load import Load
from tiering.node.offer import Offer, Remote
from tiering.store.slots import Lease, turns
from transports.address import Address

if TYPE_CHECKING:
    from tiering.node.local import LocalClient


class LocalLoad(Load):
    def __init__(self, client: "LocalClient", groups: int, job: Job, lease: Lease) -> None:
        super().__init__(client, groups, job.result, job.retired)
        self._call, self._pool = client.node.peering.driver.call, client.pool
        self._job, self._lease = job, lease
        self._is_released = False

    def __del__(self) -> None:
        if not getattr(self, "_is_released", True) and self._client.process.is_current:
            self._call(self._job.let_go)

    def _fetched(self) -> int:
        return self._job.fetched

    def _cancel(self) -> None:
        self._call(partial(self._job.end, CANCELLED))

    def _release(self) -> None:
        if self.ended.is_set:
            self._pool.unpin(self._lease)
        else:
            self._call(partial(self._job.end, CANCELLED), self._job.let_go)
        self._is_released = True  # Last, in case the above is interrupted.


class LocalOffer(Offer):
    _client: "LocalClient"

    def __init__(self, client: "LocalClient", id: str, will_end: bool) -> None:
        super().__init__(client, Remote(client.address, id))
        self._call, self._core, self._id = (
            client.node.peering.driver.call,
            client.node.peering.core,
            id,
        )
        self._keys: dict[bytes, None] = {}
        self._is_sealed = self._is_aborted = False
        self._call(partial(self._core.open_offer, id, will_end))
        self._owes_end = will_end

    def __del__(self) -> None:
        """Nobody is left to keep the promise, and until it ends the offer cannot expire."""
        if getattr(self, "_owes_end", False) and self._client.process.is_current:
            self._call(partial(self._core.end_offer, self._id, True))

    def push(self, consumer: str) -> None:
        if not self._core.context.ordered:
            super().push(consumer)
        self._client.process.require_current()
        space, peer = self._client.model.space, str(Address.parse(consumer))
        self._call(partial(self._core.push, space, peer, self._id, list(self._keys)))

    def _pin(self, keys: list[bytes]) -> int:
        pool, keys = self._client.pool, self._client.model.space.inward(keys)
        fresh = [key for key in dict.fromkeys(keys) if key not in self._keys]
        for turn in turns(len(fresh)):
            lease = self._client.lease()
            unpin = partial(pool.unpin, lease)
            try:
                slots = pool.pin(lease, fresh[turn])
                held = [k for k, slot in zip(fresh[turn], slots, strict=True) if slot is not None]
                self._call(partial(self._core.add_to_offer, self._id, held, unpin))
            except BaseException:  # Its traceback may keep the lease alive for long.
                unpin()
                raise
            self._keys.update(dict.fromkeys(held))
        return sum(key in self._keys for key in keys)

    def _end(self, aborted: bool) -> None:
        self._owes_end = False
        self._call(partial(self._end_once, aborted))

    def _end_once(self, aborted: bool) -> None:
        """Others may produce under this id, so however often it is ended, that counts once."""
        if self._is_aborted:
            return
        if not self._is_sealed:
            self._core.end_offer(self._id, aborted)
        elif aborted:
            self._core.offers.withdraw(self._id)
        self._is_sealed, self._is_aborted = not aborted, aborted
