"""A bounded memory of things that are over."""

from collections import OrderedDict
from typing import Generic, TypeVar

from p2p.core.clock import Clock, Timer

K = TypeVar("K")
V = TypeVar("V")


class Recent(Generic[K, V]):
    """Forgets an entry after `keep_s`, or sooner if `limit` newer ones come."""

    def __init__(self, clock: Clock, keep_s: float, limit: int = 16_384) -> None:
        self._clock = clock
        self._timer = Timer(clock)
        self._keep_s = keep_s
        self._limit = limit
        self._entries: OrderedDict[K, tuple[V, float]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, key: K) -> bool:
        return key in self._entries

    def get(self, key: K) -> V | None:
        entry = self._entries.get(key)
        return entry[0] if entry else None

    def put(self, key: K, value: V) -> None:
        self._entries[key] = (value, self._clock.now + self._keep_s)
        self._entries.move_to_end(key)
        if len(self._entries) > self._limit:
            self._entries.popitem(last=False)
        if not self._timer.is_set:
            self._timer.set_in(self._keep_s, self._expire)

    def forget(self, key: K) -> None:
        self._entries.pop(key, None)

    def _expire(self) -> None:
        while self._entries:
            _, forget_at = next(iter(self._entries.values()))
            if forget_at > self._clock.now:
                self._timer.set(forget_at, self._expire)
                return
            self._entries.popitem(last=False)
