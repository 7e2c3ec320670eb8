"""The two ends of a hand-off: a producer's offer, and what a consumer needs to claim it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from p2p.interface import MAX_ID_CHARS, MAX_READERS, Claim, KeySpace
from tiering.keys import tenant_of
from tiering.node.blocks import Buffer, Reservation, checked_keys
from transports.address import Address

if TYPE_CHECKING:
    from tiering.node.client import Client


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

    def claim_in(self, space: KeySpace) -> Claim:
        return Claim(space, str(Address.parse(self.address)), self.id, self.reader, self.readers)


class Offer(ABC):
    """Blocks kept for one consumer. As a context manager it seals, or aborts on an exception."""

    def __init__(self, client: "Client[Any]", remote: Remote) -> None:
        self._client, self.remote = client, remote
        self.is_open = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        if error_type is None:
            self.seal()
        elif self._client.process.is_current:
            self.abort()

    def add(
        self, keys: Iterable[bytes], blocks: Iterable[Buffer] | None = None, start: int = 0
    ) -> int:
        """Offer `keys`, first storing `blocks` as `Tier.put` does. Returns how many are offered."""
        self._client.process.require_current()
        if not self.is_open:
            raise ValueError("this offer has been sealed or aborted")
        tenant, keys = tenant_of(keys), checked_keys(keys)
        if blocks is None:
            return self._pin(keys)
        with Reservation(self._client, keys, start, tenant) as reservation:
            reservation.fill(blocks, start)
            reservation.commit()
            return self._pin(keys)

    def seal(self) -> None:
        """No more blocks will come. A consumer that waits for one is told at once."""
        self._close(aborted=False)

    def abort(self) -> None:
        """Give up. The consumer hears at once, and keeps what it has."""
        self._close(aborted=True)

    def push(self, consumer: str) -> None:
        """On an ordered transport, send what has been offered without waiting for a claim."""
        self._client.process.require_current()
        raise ValueError("only an ordered transport can push: a NIXL write needs its slots")

    def _close(self, aborted: bool) -> None:
        self._client.process.require_current()
        self.is_open = False
        self._end(aborted)

    @abstractmethod
    def _pin(self, keys: list[bytes]) -> int: ...

    @abstractmethod
    def _end(self, aborted: bool) -> None: ...


def check_id(id: str) -> None:
    if not isinstance(id, str) or not 0 < len(id) <= MAX_ID_CHARS or not id.isprintable():
        raise ValueError(f"a hand-off's id must be 1 to {MAX_ID_CHARS} printable characters")
