"""What a scenario or a benchmark requires, at once or in time."""

import time
from collections.abc import Callable
from typing import TypeVar

from kvpeer.console import Failure

T = TypeVar("T")

# Long enough for a loaded machine. Only a run that is failing waits this long.
PATIENCE_S = 30.0


class Breach(Failure):
    """Something did not behave as the run demands."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Breach(problem)


def wait_for(what: str, condition: Callable[[], T], timeout_s: float = PATIENCE_S) -> T:
    started_at = time.monotonic()
    while not (value := condition()):
        if (waited_s := time.monotonic() - started_at) > timeout_s:
            raise Breach(f"waited {timeout_s:g} s for {what}")
        time.sleep(min(0.002 + waited_s / 20, 0.05))
    return value
