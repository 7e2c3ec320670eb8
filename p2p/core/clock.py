"""The core's view of time: what the driver last said it was, and the deadlines in order."""

import math
from collections.abc import Callable
from itertools import count

from sortedcontainers import SortedList

Action = Callable[[], object]
_Entry = tuple[float, int, "Timer", Action]


class Clock:
    def __init__(self, now: float = 0.0) -> None:
        self.now = now
        self._entries: SortedList[_Entry] = SortedList()
        self._serials = count()  # Equal deadlines fire in the order that they were set.

    @property
    def wait_s(self) -> float:
        """How long until the next deadline."""
        return self._entries[0][0] - self.now if self._entries else math.inf

    def reset(self, timer: "Timer", at: float, action: Action) -> "Timer":
        """Set a timer that may still be `UNSET`, and return it or the one made in its place."""
        if timer is UNSET:
            if at == math.inf:
                return UNSET
            timer = Timer(self)
        timer.set(at, action)
        return timer

    def fire_next(self) -> bool:
        """Act on the earliest deadline, if it has passed."""
        if self.wait_s > 0:
            return False
        _, _, timer, action = self._entries[0]
        timer.cancel()
        action()
        return True


class Timer:
    """One deadline. One that moves later often is best left alone, and set again when it fires."""

    __slots__ = ("_clock", "_entry")

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._entry: _Entry | None = None

    @property
    def at(self) -> float:
        return self._entry[0] if self._entry else math.inf

    @property
    def is_set(self) -> bool:
        return self._entry is not None

    def set(self, at: float, action: Action) -> None:
        self.cancel()
        if at < math.inf:
            self._entry = (at, next(self._clock._serials), self, action)
            self._clock._entries.add(self._entry)

    def set_in(self, delay_s: float, action: Action) -> None:
        self.set(self._clock.now + delay_s, action)

    def cancel(self) -> None:
        if self._entry:
            self._clock._entries.remove(self._entry)
            self._entry = None


# In place of a timer that is seldom needed. Thousands of them would lengthen each collection.
UNSET = Timer(Clock())
