"""Counts the lines of kvpeer's own code that run. Unlike a clock, it gives the same every time."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from tiering.store.slots import SlotTable

_COUNTED = ("p2p.", "tiering.")
# How much these do depends on when the garbage collector last ran. The first is the wrapper
# that every change to a shelf shares.
_UNCOUNTED = (SlotTable.take.__code__, SlotTable._recover.__code__)

_Tracer = Callable[[FrameType, str, Any], Any]


class WorkMeter:
    def __init__(self) -> None:
        self.lines = 0

    @contextmanager
    def counting(self) -> Iterator[None]:
        before = sys.gettrace()
        sys.settrace(self._enter)
        try:
            yield
        finally:
            sys.settrace(before)

    def _enter(self, frame: FrameType, event: str, argument: object) -> _Tracer | None:
        is_ours = frame.f_globals.get("__name__", "").startswith(_COUNTED)
        return self._count if is_ours and frame.f_code not in _UNCOUNTED else None

    def _count(self, frame: FrameType, event: str, argument: object) -> _Tracer:
        self.lines += 1
        return self._count
