"""The harness's hold on an engine in another process."""

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from kvpeer.child import Child
from kvpeer.lab.chaos.engine import Engine
from kvpeer.lab.chaos.spy import Mishap
from kvpeer.lab.chaos.usage import Usage
from kvpeer.lab.namespaces import Host
from tiering import Layout
from transports.faults import Plan

T = TypeVar("T")

# Long enough for a loaded machine. Only a scenario that is failing waits this long.
PATIENCE_S = 30.0
ENVIRONMENT = {"UCX_NET_DEVICES": "lo", "UCX_LOG_LEVEL": "fatal", "NIXL_LOG_LEVEL": "FATAL"}


class Breach(Exception):
    """The tier did not behave as the scenario demands."""


def wait_for(what: str, condition: Callable[[], T], timeout_s: float = PATIENCE_S) -> T:
    started_at = time.monotonic()
    while not (value := condition()):
        if (waited_s := time.monotonic() - started_at) > timeout_s:
            raise Breach(f"waited {timeout_s:g} s for {what}")
        time.sleep(min(0.002 + waited_s / 20, 0.05))
    return value


class HostedEngine(Host, Engine):
    """An engine in a network namespace of its own."""


if TYPE_CHECKING:
    _Forwarding = Engine
else:

    class _Forwarding:
        def __getattr__(self, method):
            return partial(self.call, method)


class Peer(_Forwarding):
    """Has every method of `Engine`, and takes their arguments by position."""

    def __init__(self, engine: Callable[[], Engine] = Engine) -> None:
        self.child = Child(engine, environment=ENVIRONMENT)
        self.ip, self.address = "127.0.0.1", ""
        self.is_alive, self.is_open, self.is_frozen = True, False, False
        self._owes_answer = False

    def call(self, method: str, *arguments: object) -> Any:
        self.child.begin(method, *arguments)
        return self.child.finish(2 * PATIENCE_S)

    def start(self, layout: Layout, slots: int, settings: dict[str, object]) -> Self:
        self.address = self.open(layout, slots, settings)
        self.recipe = layout, slots, settings | {"listen": self.address}
        self.is_open = True
        return self

    def stop(self) -> None:
        self.close()
        self.is_open = False

    def usage(self) -> Usage:
        return Usage.of(self.child.pid)

    def growth(self, before: Usage, allowed: Usage) -> dict[str, int]:
        return self.usage().growth(before, allowed)

    def freeze(self) -> None:
        self.child.freeze()
        self.is_frozen = True

    def freeze_in_write(self, moment: Mishap) -> None:
        """Let its stalled writes go, and have it stop dead in the first of them."""
        self.child.begin("inject", Plan(), {moment: 1})
        wait_for("the server to post a write", self.child.is_frozen)
        self.is_frozen = self._owes_answer = True

    def thaw(self) -> None:
        self.child.thaw()
        if self._owes_answer:
            self.child.finish(PATIENCE_S)
        self.is_frozen = self._owes_answer = False

    def kill(self) -> None:
        self.child.__exit__()
        self.is_alive = self.is_open = self.is_frozen = False
