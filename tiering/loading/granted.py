"""A sink in an engine's own pool, as vLLM's is: the engine chooses the slots, and answers late.

The load says which keys it could bring, and some steps later the engine *grants* slots for those
that it still wants. Each slot is given to one writer only. What fails to arrive is handed back
unfilled, and asked for again.
"""

import threading
from collections.abc import Callable, Sequence
from itertools import dropwhile, takewhile

from tiering.loading.transfer import Transfer


class Grant:
    """`on_done` is called once, on the driver's thread, with the keys that arrived."""

    def __init__(
        self, slots: dict[bytes, int], is_last: bool, on_done: Callable[["Grant"], None]
    ) -> None:
        self.unused, self.size, self.is_last = dict(slots), len(slots), is_last
        self.arrived: list[bytes] = []
        self.released = threading.Event()  # Nothing more can land in the other keys' slots.
        self._on_done: Callable[[Grant], None] | None = on_done
        self._fillings = 0

    @property
    def is_open(self) -> bool:
        return self._on_done is not None

    def count_filling(self, change: int) -> None:
        self._fillings += change
        if not self._fillings and not self.is_open:
            self.released.set()

    def close(self) -> None:
        if on_done := self._on_done:
            self._on_done, self.unused = None, {}
            self.count_filling(0)
            on_done(self)


class _Filling:
    def __init__(self, grant: Grant, keys: list[bytes], settled: set[bytes]) -> None:
        self._grant, self._keys, self._settled = grant, keys, settled
        self.slots = list(map(grant.unused.pop, keys))
        grant.count_filling(+1)

    def commit(self, indexes: Sequence[int]) -> bool:
        if self._grant.is_open:  # Otherwise the engine has been told that they failed.
            keys = [self._keys[i] for i in indexes]
            self._grant.arrived += keys
            self._settled.update(keys)
        return True

    def unpin(self) -> None:
        """The engine holds a grant's slots until it is done."""

    def give_back(self) -> None:
        self._grant.count_filling(-1)


class GrantedSink:
    """One load's. `on_wanted` is told which keys it wants slots for, and `grant` is the answer."""

    def __init__(self, keys: Sequence[bytes], on_wanted: Callable[[list[bytes]], None]) -> None:
        self.incoming: dict[bytes, Transfer] = {}  # The engine itself loads no key twice at once.
        self._keys, self._on_wanted = keys, on_wanted
        self._settled: set[bytes] = set()  # Those that have arrived, or that it does not want.
        self._wanted: list[bytes] = []
        self._grant: Grant | None = None
        self._on_answer: Callable[[], None] | None = None
        self._is_over = False

    def grant(self, grant: Grant) -> None:
        if self._grant is None:
            self._settled = set(self._keys).difference(grant.unused)
        else:  # It has come by the keys that it passed over. Any after its last may lack room.
            passed = dropwhile(lambda key: key not in grant.unused, reversed(self._wanted))
            self._settled.update(key for key in passed if key not in grant.unused)
        self._grant = grant
        if self._is_over:
            grant.close()
        elif on_answer := self._on_answer:
            self._on_answer = None
            on_answer()

    @property
    def is_late(self) -> bool:
        return self._grant is None or not self._grant.is_last

    def has_spare(self, count: int) -> bool:
        """The engine evicts a block for every key that is promised, unless it has already."""
        return self._grant is not None

    def pin(self, keys: Sequence[bytes]) -> list[bool]:
        return list(map(self._settled.__contains__, keys))

    def pin_leading(self, keys: Sequence[bytes]) -> int:
        return [*self.pin(keys), False].index(False)

    def reserve(self, keys: list[bytes], parents: list[bytes | None]) -> _Filling | None:
        if self._grant and (granted := list(takewhile(self._grant.unused.__contains__, keys))):
            return _Filling(self._grant, granted, self._settled)
        return None

    def ask_for_slots(self, keys: list[bytes], on_answer: Callable[[], None]) -> None:
        if self._grant:
            self._grant.close()
        self._wanted, self._on_answer = keys, on_answer
        self._on_wanted(keys)

    def load_ended(self) -> None:
        self._is_over, self._on_answer = True, None
        if self._grant:
            self._grant.close()

    def release(self) -> bool:
        return True
