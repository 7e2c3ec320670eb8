"""Things to do later, on real or simulated time.

What is wrapped must be called from one thread, so a timer never acts. It only wakes the owner,
whose next `poll` or `receive` runs whatever is due.
"""

import heapq
import itertools
import math
import threading
from collections import deque
from collections.abc import Callable

Clock = Callable[[], float]
Timer = Callable[[float, Callable[[], None]], object]  # Calls back after so many seconds.


def real_timer(delay_s: float, callback: Callable[[], None]) -> None:
    timer = threading.Timer(delay_s, callback)
    timer.daemon = True
    timer.start()


class Agenda:
    def __init__(self, clock: Clock, timer: Timer, wake: Callable[[], None]) -> None:
        self.now = clock
        self._timer = timer
        self._wake = wake
        self._actions: list[tuple[float, int, Callable[[], None]]] = []
        self._serials = itertools.count()
        self._alarm_at = math.inf
        self._alarms_rung: deque[float] = deque()

    def add(self, due_at: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._actions, (due_at, next(self._serials), action))
        self._set_alarm()

    def run_due(self) -> None:
        # Rounding can leave a simulated clock just short of the alarm that it rang.
        now = self.now()
        while self._alarms_rung:
            now = max(now, self._alarms_rung.popleft())
        if self._alarm_at <= now:
            self._alarm_at = math.inf
        while self._actions and self._actions[0][0] <= now:
            heapq.heappop(self._actions)[2]()
        self._set_alarm()

    def clear(self) -> None:
        self._actions.clear()

    def _set_alarm(self) -> None:
        if not self._actions or self._actions[0][0] >= self._alarm_at:
            return
        alarm_at = self._alarm_at = self._actions[0][0]

        def ring() -> None:
            self._alarms_rung.append(alarm_at)
            self._wake()

        self._timer(max(0.0, alarm_at - self.now()), ring)
