"""A load and an offer in this process, as their callers hold them."""

from functools import partial

from p2p.interface import CANCELLED, Driver
from tiering.loading.job import Job
from tiering.store.pool import Pool
from tiering.store.shelf import Lease, turns


class EmbeddedLoad:
    def __init__(self, driver: Driver, job: Job, pool: Pool, lease: Lease) -> None:
        self._driver, self._job, self._pool, self._lease = driver, job, pool, lease
        self.home, self.result, self.retired = pool.home, job.result, job.retired
        self._is_released = False

    def __del__(self) -> None:
        if not getattr(self, "_is_released", True) and self.home.is_here:
            self._driver.call(self._job.let_go)

    @property
    def fetched(self) -> int:
        return self._job.fetched

    @property
    def is_on_own_thread(self) -> bool:
        return self._driver.is_current_thread

    def cancel(self) -> None:
        self._driver.call(partial(self._job.end, CANCELLED))

    def release(self) -> None:
        if self.result.is_kept:
            self._pool.unpin(self._lease)
        else:
            self._driver.call(partial(self._job.end, CANCELLED), self._job.let_go)
        self._is_released = True  # Last, in case the above is interrupted.


class EmbeddedOffer:
    def __init__(self, driver: Driver, pool: Pool, id: str, will_end: bool) -> None:
        self._call, self._node, self._pool, self._id = driver.call, driver.node, pool, id
        self._keys: dict[bytes, None] = {}
        self._is_sealed = self._is_aborted = False
        self._call(partial(self._node.open_offer, id, will_end))
        self._owes_end = will_end

    def __del__(self) -> None:
        """Nobody is left to keep the promise, and until it ends the offer cannot expire."""
        if getattr(self, "_owes_end", False) and self._pool.home.is_here:
            self._call(partial(self._node.end_offer, self._id, True))

    def pin(self, keys: list[bytes]) -> int:
        fresh = [key for key in dict.fromkeys(keys) if key not in self._keys]
        for turn in turns(len(fresh)):
            lease = self._pool.lease()
            unpin = partial(self._pool.unpin, lease)
            try:
                slots = self._pool.pin(lease, fresh[turn])
                held = [k for k, slot in zip(fresh[turn], slots, strict=True) if slot is not None]
                self._call(partial(self._node.add_to_offer, self._id, held, unpin))
            except BaseException:  # Its traceback may keep the lease alive for long.
                unpin()
                raise
            self._keys.update(dict.fromkeys(held))
        return sum(key in self._keys for key in keys)

    def end(self, aborted: bool) -> None:
        self._owes_end = False
        self._call(partial(self._end, aborted))

    def push(self, peer: str) -> None:
        if not self._node.context.ordered:
            raise ValueError("only an ordered transport can push: a NIXL write needs its slots")
        self._call(partial(self._node.push, peer, self._id, list(self._keys)))

    def _end(self, aborted: bool) -> None:
        """Others may produce under this id, so however often it is ended, that counts once."""
        if self._is_aborted:
            return
        if not self._is_sealed:
            self._node.end_offer(self._id, aborted)
        elif aborted:
            self._node.offers.withdraw(self._id)
        self._is_sealed, self._is_aborted = not aborted, aborted
