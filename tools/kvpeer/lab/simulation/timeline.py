"""Simulated time: a queue of actions, and a record of what happened."""

import heapq
import itertools
import math
import traceback
from collections.abc import Callable
from typing import NamedTuple

Action = Callable[[], object]

# A seed takes a few thousand steps and entries. Far more means nodes that keep each other busy.
MOST_EVENTS = 200_000


class Violation(Exception):
    """An invariant was broken."""


class Entry(NamedTuple):
    at: float
    node: str
    verb: str
    subject: object  # Kept as it is, since most runs never print it.


class Timeline:
    def __init__(self) -> None:
        self.now = 0.0
        self.entries: list[Entry] = []
        self.steps = 0
        self._queue: list[tuple[float, int, Action]] = []
        self._serials = itertools.count()
        self._violation: str | None = None

    @property
    def is_quiet(self) -> bool:
        return not self._queue

    def after(self, delay_s: float, action: Action) -> None:
        heapq.heappush(self._queue, (self.now + delay_s, next(self._serials), action))

    def note(self, node: str, verb: str, subject: object = "") -> None:
        self.entries.append(Entry(self.now, node, verb, subject))
        if len(self.entries) == MOST_EVENTS:
            raise Violation("the nodes never come to rest")  # They may be looping in one step.

    def fail(self, node: str, problem: str) -> None:
        """Stop after this step. Raising would not do: a driver survives a transport's errors."""
        if self._violation is None:
            self._violation = f"{node}: {problem}"
            self.note(node, "VIOLATION", problem)

    def run(self, for_s: float, until: Callable[[], object] = lambda: False) -> bool:
        """Take steps until a condition holds or the time is up, and say whether it holds."""
        stop_at = self.now + for_s
        while self._violation is None:
            if until():
                return True
            if (self._queue[0][0] if self._queue else math.inf) > stop_at:
                self.now = stop_at
                return False
            self.now, _, action = heapq.heappop(self._queue)
            self.steps += 1
            if self.steps == MOST_EVENTS:
                self.fail("the world", "the nodes never come to rest")
            try:
                action()
            except Exception as error:
                self.note("", "traceback", traceback.format_exc())
                self.fail("an exception", repr(error))
        raise Violation(self._violation)
