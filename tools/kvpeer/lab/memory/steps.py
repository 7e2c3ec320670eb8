"""Everything that takes time on a real network is a step here, run when the schedule says."""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True, eq=False)
class Step:
    """Call it once. Its two ends are links or transports, so a schedule can freeze or part them."""

    owner: object  # The sender.
    target: object  # None if nobody is there.
    _action: Callable[[], None]
    _lock: "threading.RLock"

    def __call__(self) -> None:
        with self._lock:
            self._action()


class Steps:
    def __init__(self, schedule: Callable[[Step], object] | None) -> None:
        self.lock = threading.RLock()  # Guards the whole network, for drivers on real threads.
        self._schedule = schedule or Step.__call__
        self._unscheduled: deque[Step] = deque()
        self._scheduling = False

    def add(self, owner: object, target: object, action: Callable[[], None]) -> None:
        with self.lock:
            self._unscheduled.append(Step(owner, target, action, self.lock))
            # A step that runs at once adds the next, and a long write must not recurse.
            if self._scheduling:
                return
            self._scheduling = True
            try:
                while self._unscheduled:
                    self._schedule(self._unscheduled.popleft())
            finally:
                self._scheduling = False
