"""The two ends of a hand-off: a producer's offer, and what a consumer needs to claim it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Self

from p2p.interface import MAX_ID_CHARS, MAX_READERS, Claim, Driver
from tiering.blocks import Buffer, Reservation, checked_keys
from tiering.store.pool import Pool, turns
from transports.address import Address


@dataclass(frozen=True)
class Remote:
    """Where an offer is, under the producer's id for it.

    When several consumers share one offer, each is one `reader` of `readers`, and the producer
    keeps the blocks until all of them have finished.
    """

    address: str
    id: str
    reader: int = 0
    readers: int = 1

    def __post_init__(self) -> None:
        Address.parse(self.address)
        check_id(self.id)
        if not 0 <= self.reader < self.readers <= MAX_READERS:
            raise ValueError(f"there is no reader {self.reader} of {self.readers}")

    def _claim(self) -> Claim:
        return Claim(str(Address.parse(self.address)), self.id, self.reader, self.readers)


class Offer:
    """Blocks kept for one consumer. As a context manager it seals, or aborts on an exception."""

    def __init__(self, driver: Driver, pool: Pool, id: str) -> None:
        pool.home.require()
        self._driver, self._node, self._pool = driver, driver.node, pool
        self.remote = Remote(driver.link.address, id)
        self._keys: dict[bytes, None] = {}
        self._is_open = True
        driver.call(partial(self._node.open_offer, id))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        if error_type is None:
            self.seal()
        elif self._pool.home.is_here:
            self.abort()

    def add(
        self, keys: Iterable[bytes], blocks: Iterable[Buffer] | None = None, start: int = 0
    ) -> int:
        """Offer `keys`, first storing `blocks` as `Tier.put` does. Returns how many are offered."""
        if not self._is_open:
            raise ValueError("this offer has been sealed or aborted")
        keys = checked_keys(keys)
        if blocks is None:
            return self._offer(keys)
        with Reservation(self._pool, keys, start) as reservation:
            reservation.fill(blocks, start)
            reservation.commit()
            return self._offer(keys)

    def seal(self) -> None:
        """No more blocks will come. A consumer that waits for one is told at once."""
        self._is_open = False
        self._call(partial(self._node.end_offer, self.remote.id))

    def abort(self) -> None:
        """Give up. The consumer hears at once, and keeps what it has."""
        self._is_open = False
        self._call(partial(self._node.end_offer, self.remote.id, aborted=True))

    def push(self, consumer: str) -> None:
        """On an ordered transport, send what has been offered without waiting for a claim."""
        if not self._node.context.ordered:
            raise ValueError("only an ordered transport can push: a NIXL write needs its slots")
        peer = str(Address.parse(consumer))
        self._call(partial(self._node.push, peer, self.remote.id, list(self._keys)))

    def _call(self, action: Callable[[], None]) -> None:
        self._pool.home.require()
        self._driver.call(action)

    def _offer(self, keys: list[bytes]) -> int:
        fresh = [key for key in dict.fromkeys(keys) if key not in self._keys]
        for turn in turns(len(fresh)):
            lease = self._pool.lease()
            unpin = partial(self._pool.unpin, lease)
            try:
                slots = self._pool.pin(lease, fresh[turn])
                held = [k for k, slot in zip(fresh[turn], slots, strict=True) if slot is not None]
                self._call(partial(self._node.add_to_offer, self.remote.id, held, unpin))
            except BaseException:  # Its traceback may keep the lease alive for long.
                unpin()
                raise
            self._keys.update(dict.fromkeys(held))
        return sum(key in self._keys for key in keys)


def check_id(id: str) -> None:
    if not isinstance(id, str) or not 0 < len(id) <= MAX_ID_CHARS or not id.isprintable():
        raise ValueError(f"a hand-off's id must be 1 to {MAX_ID_CHARS} printable characters")
