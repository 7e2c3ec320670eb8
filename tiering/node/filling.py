"""Our own pool, as one load sees it."""

from collections.abc import Callable, Mapping, Sequence

from p2p.interface import TURN_KEYS, Entry, pick
from tiering.loading.transfer import Transfer
from tiering.store.pool import Pool
from tiering.store.slots import Lease


class PoolFilling:
    def __init__(
        self,
        pool: Pool,
        model: bytes,
        keys: list[bytes],
        parents: list[bytes | None],
        used_at: list[int] | None = None,
        spares_newer: bool = False,
    ) -> None:
        self._pool, self._lease = pool, pool.lease(used_at is None, model)
        self._keys, self._parents, self._used_at = keys, tuple(parents), used_at
        self.slots = pool.take(self._lease, len(keys), used_at if spares_newer else None)

    def commit(self, indexes: Sequence[int]) -> None:
        keys, parents = pick(self._keys, indexes), pick(self._parents, indexes)
        used_at = self._used_at and pick(self._used_at, indexes)
        self._pool.commit(self._lease, keys, parents, pick(self.slots, indexes), used_at)

    def unpin(self) -> None:
        self._pool.unpin(self._lease)

    def give_back(self) -> None:
        self._pool.give_back(self._lease)


class PoolSink:
    is_late = False

    def __init__(
        self, pool: Pool, model: bytes, incoming: dict[bytes, Transfer], is_use: bool = True
    ) -> None:
        self._pool, self.incoming = pool, incoming
        self.lease: Lease = pool.lease(is_use, model)

    def has_spare(self, count: int) -> bool:
        return self._pool.unused() >= count

    def pin(self, keys: Sequence[bytes]) -> list[bool]:
        slots = self._pool.pin(self.lease, keys)
        if slots.count(None) == len(slots):
            return [False] * len(slots)
        return [slot is not None for slot in slots]

    def pin_leading(self, keys: Sequence[bytes]) -> int:
        return len(self._pool.pin_leading(self.lease, keys))

    def reserve(self, keys: list[bytes], parents: list[bytes | None]) -> PoolFilling | None:
        filling = PoolFilling(self._pool, self.lease.model, keys, parents)
        return filling if filling.slots else None

    def ask_for_slots(self, keys: list[bytes], on_answer: Callable[[], None]) -> None:
        raise AssertionError("the pool has no slots but those that `reserve` gives")

    def load_ended(self) -> None:
        """Its pins are the caller's to release."""

    def release(self) -> bool:
        self._pool.unpin(self.lease, most=TURN_KEYS)
        return not self.lease.pinned


class CopySink(PoolSink):
    """For blocks that were stored before, and keep their own parents and last use."""

    def __init__(
        self,
        pool: Pool,
        model: bytes,
        incoming: dict[bytes, Transfer],
        entries: Mapping[bytes, Entry],
        spares_newer: bool,
    ) -> None:
        super().__init__(pool, model, incoming, is_use=False)
        self._entries, self._spares_newer = entries, spares_newer

    def reserve(self, keys: list[bytes], parents: list[bytes | None]) -> PoolFilling | None:
        entries = [self._entries[key] for key in keys]
        parents, used_at = [e.parent for e in entries], [e.used_at for e in entries]
        filling = PoolFilling(
            self._pool, self.lease.model, keys, parents, used_at, self._spares_newer
        )
        return filling if filling.slots else None
