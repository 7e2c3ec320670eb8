"""The core's view of time: what the driver last said it was, and one next deadline."""

import math

SWEEP_INTERVAL_S = 0.02


class Clock:
    """Deadlines are plain fields ending in `_at`, so there are no timers to keep in step.

    Anything that happens asks for a sweep soon. The sweep puts every deadline to `passed`, which
    notes the nearest one that is still ahead. An idle node therefore sleeps.
    """

    def __init__(self, now: float = 0.0) -> None:
        self.now = now
        self.sweep_at = math.inf

    def sweep_soon(self) -> None:
        self.sweep_by(self.now + SWEEP_INTERVAL_S)

    def sweep_by(self, at: float) -> None:
        self.sweep_at = min(self.sweep_at, at)

    def passed(self, deadline_at: float) -> bool:
        if deadline_at <= self.now:
            self.sweep_soon()  # Acting on a deadline may set new ones.
            return True
        self.sweep_by(deadline_at)
        return False
