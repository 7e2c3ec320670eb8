"""Blocks as an engine reads and writes them: in place, in the pool."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from p2p.interface import MAX_KEY_BYTES

if TYPE_CHECKING:
    from tiering.node.client import Client

Buffer = bytes | bytearray | memoryview | NDArray[Any]
_ONLY_BYTES = frozenset([bytes])


class Blocks:
    """A leading run of blocks, which cannot be evicted until it is released, or dropped."""

    def __init__(self, client: "Client[Any]", keys: Sequence[bytes]) -> None:
        self._client, self._lease = client, client.lease()
        self._is_released = False
        try:
            self.slots = client.pin_leading(self._lease, keys)
        except BaseException:  # Its traceback may keep this object alive for long.
            self.release()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __len__(self) -> int:
        return len(self.slots)

    def __getitem__(self, index: int) -> NDArray[np.uint8]:
        """A read-only view, good until the release. Copy it to keep it longer."""
        self._client.process.require_current()
        if self._is_released:
            raise ValueError("these blocks have been released")
        block: NDArray[np.uint8] = self._client.memory[self.slots[index]]
        block.setflags(write=False)
        return block

    def __iter__(self) -> Iterator[NDArray[np.uint8]]:
        return (self[index] for index in range(len(self)))

    def release(self) -> None:
        self._is_released = True
        self._client.release(self._lease)


# A caller that has been told its slots outside a `with` may write to them whatever it drops.
_set_aside: set["Reservation"] = set()


class Reservation:
    """Slots to fill in place. They are stored if the `with` ends normally, and freed if not.

    Block `keys[indexes[i]]` goes in `slots[i]`. Blocks that are already here get no slot, nor do
    repeats of a key, nor the last ones when the pool is full.
    """

    def __init__(
        self, client: "Client[Any]", keys: list[bytes], start: int, tenant: int = 0
    ) -> None:
        if not 0 <= start <= len(keys):
            raise ValueError(f"start is {start}, but there are {len(keys)} keys")
        self._client, self._keys, self._lease = client, keys, client.lease()
        self._is_entered, self._tenant = False, tenant
        try:
            found = client.pin(self._lease, keys)
            first_index: dict[bytes, int] = {}  # Prompts that share a prefix repeat keys.
            for index in range(start, len(keys)):
                if found[index] is None:
                    first_index.setdefault(keys[index], index)
            absent = list(first_index.values())
            self._slots = client.take(self._lease, len(absent))
        except BaseException:  # Its traceback may keep this object alive for long.
            client.release(self._lease)
            raise
        self.indexes = absent[: len(self._slots)]
        # How many of `keys[start:]`, from the first, are in the pool once this is stored.
        self.stored = [*absent, len(keys)][len(self._slots)] - start

    @property
    def slots(self) -> list[int]:
        if not self._is_entered:
            _set_aside.add(self)
        return self._slots

    def __enter__(self) -> Self:
        self._is_entered = True
        _set_aside.discard(self)
        return self

    def __exit__(self, error_type: object, *details: object) -> None:
        try:
            if error_type is None:
                self.commit()
        finally:
            self._slots, self.indexes = [], []
            self._client.release(self._lease)

    def commit(self) -> None:
        """Store the blocks now. They stay pinned until the `with` ends."""
        self._client.process.require_current()
        slots, indexes, self._slots, self.indexes = self._slots, self.indexes, [], []
        keys = [self._keys[i] for i in indexes]
        parents = [self._keys[i - 1] if i else None for i in indexes]
        self._client.commit(self._lease, keys, parents, slots, self._tenant)

    def fill(self, blocks: Iterable[Buffer], start: int) -> None:
        self._client.process.require_current()
        slot_for = dict(zip(self.indexes, self._slots, strict=True))
        count, size = 0, self._client.memory.shape[1]
        for count, block in enumerate(blocks, 1):
            data = np.frombuffer(block, np.uint8)
            if len(data) != size:
                raise ValueError(f"block {count - 1} has {len(data)} bytes, not {size}")
            if (slot := slot_for.get(start + count - 1)) is not None:
                self._client.memory[slot] = data
        if count != len(self._keys) - start:
            raise ValueError(f"got {count} blocks for {len(self._keys) - start} keys")


def checked_keys(keys: Iterable[bytes]) -> list[bytes]:
    keys = list(keys)
    if not _ONLY_BYTES.issuperset(map(type, keys)):
        wrong = next(key for key in keys if type(key) is not bytes)
        raise TypeError(f"a key must be bytes, not {type(wrong).__name__}")
    if keys and max(map(len, keys)) > MAX_KEY_BYTES:
        raise ValueError(f"a key may have at most {MAX_KEY_BYTES} bytes")
    return keys
