"""The harness's hold on an object in another process, and how it waits for one."""

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from kvpeer.child import Child
from kvpeer.lab.chaos.usage import Usage, excess

T = TypeVar("T")

# Long enough for a loaded machine. Only a scenario that is failing waits this long.
PATIENCE_S = 30.0
ENVIRONMENT = {"UCX_NET_DEVICES": "lo", "UCX_LOG_LEVEL": "fatal", "NIXL_LOG_LEVEL": "FATAL"}


class Breach(Exception):
    """The tier did not behave as the scenario demands."""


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


class Process:
    """Has every method of the object that `factory` makes, and takes arguments by position.

    A subclass tells the type checker which, by naming that object's class as a base for it alone.
    """

    def __init__(self, factory: Callable[..., object], *arguments: object) -> None:
        self.child = Child(factory, *arguments, environment=ENVIRONMENT)
        self.is_alive, self.is_frozen = True, False

    if not TYPE_CHECKING:

        def __getattr__(self, method):
            return partial(self.call, method)

    def call(self, method: str, *arguments: object) -> Any:
        self.child.begin(method, *arguments)
        return self.child.finish(2 * PATIENCE_S)

    def usage(self) -> Usage:
        return Usage.of(self.child.pid)

    def growth(self, before: Usage, allowed: Usage) -> dict[str, int]:
        return excess(before, self.usage(), allowed)

    def freeze(self) -> None:
        self.child.freeze()
        self.is_frozen = True

    def thaw(self) -> None:
        self.child.thaw()
        self.is_frozen = False

    def kill(self) -> None:
        self.child.__exit__()
        self.is_alive = self.is_frozen = False
