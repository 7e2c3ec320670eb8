"""Our own pool, as one load sees it."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress

from p2p.interface import TURN_KEYS, Entry, pick
from tiering.loading.transfer import Transfer
from tiering.store.pool import Pool
from tiering.store.slots import Lease


class PoolFilling:
    def __init__(
        self,
        pool: Pool,
        lease: Lease,
        keys: list[bytes],
        parents: list[bytes | None],
        tenant: int = 0,
        values: Sequence[int] = (),
    ) -> None:
        """Given their `values`, its blocks push out only those that are worth less."""
        self._pool, self._lease = pool, lease
        self._keys, self._parents, self._tenant = keys, tuple(parents), tenant
        self.slots = pool.take(lease, len(keys), values)

    def commit(self, indexes: Sequence[int]) -> bool:
        pool, slots = self._pool, pick(self.slots, indexes)
        pool.set_origins(slots, None)  # Those whose source has not stated them.
        if pool.max_age_s:
            indexes = list(compress(indexes, pool.are_young(slots)))
        keys, parents = pick(self._keys, indexes), pick(self._parents, indexes)
        pool.commit(self._lease, keys, parents, pick(self.slots, indexes), self._tenant)
        return len(keys) == len(slots)

    def unpin(self) -> None:
        self._pool.unpin(self._lease)

    def give_back(self) -> None:
        self._pool.give_back(self._lease)


class PoolSink:
    is_late = False

    def __init__(
        self, pool: Pool, model: bytes, incoming: dict[bytes, Transfer], tenant: int = 0
    ) -> None:
        self._pool, self.incoming, self._tenant = pool, incoming, tenant
        self.lease: Lease = pool.lease(True, model)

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
        lease = self._pool.lease(True, self.lease.model)
        filling = PoolFilling(self._pool, lease, keys, parents, self._tenant)
        return filling if filling.slots else None

    def ask_for_slots(self, keys: list[bytes], on_answer: Callable[[], None]) -> None:
        raise AssertionError("the pool has no slots but those that `reserve` gives")

    def load_ended(self) -> None:
        """Its pins are the caller's to release."""

    def release(self) -> bool:
        self._pool.unpin(self.lease, most=TURN_KEYS)
        return not self.lease.pinned


class CopySink(PoolSink):
    """For blocks that were stored before, and keep their own parents and values."""

    def __init__(
        self,
        pool: Pool,
        model: bytes,
        incoming: dict[bytes, Transfer],
        entries: Mapping[bytes, Entry],
        spares_newer: bool,
    ) -> None:
        super().__init__(pool, model, incoming)
        self.lease.is_use = False
        self._entries, self._spares_newer = entries, spares_newer

    def reserve(self, keys: list[bytes], parents: list[bytes | None]) -> PoolFilling | None:
        pool, entries = self._pool, [self._entries[key] for key in keys]
        lease, parents = pool.lease(False, self.lease.model), [entry.parent for entry in entries]
        values = list(map(pool.worth.of, entries)) if self._spares_newer else ()
        filling = PoolFilling(pool, lease, keys, parents, values=values)
        pool.describe(filling.slots, entries)
        return filling if filling.slots else None
