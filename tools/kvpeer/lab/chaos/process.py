"""The harness's hold on an object in another process."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from kvpeer.child import Child
from kvpeer.lab.chaos.usage import Usage, excess
from kvpeer.lab.checks import PATIENCE_S

ENVIRONMENT = {"UCX_NET_DEVICES": "lo", "UCX_LOG_LEVEL": "fatal", "NIXL_LOG_LEVEL": "FATAL"}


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
