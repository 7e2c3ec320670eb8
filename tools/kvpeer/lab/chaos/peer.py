"""The harness's hold on an engine that embeds its node."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Self

from kvpeer.lab.chaos.engine import Engine
from kvpeer.lab.chaos.process import Process
from kvpeer.lab.chaos.spy import Mishap
from kvpeer.lab.chaos.usage import Usage
from kvpeer.lab.checks import PATIENCE_S, wait_for
from kvpeer.lab.namespaces import Host
from tiering import Layout
from transports.faults import Plan

if TYPE_CHECKING:
    _Engine = Engine
else:
    _Engine = object


class HostedEngine(Host, Engine):
    """An engine in a network namespace of its own."""


class Peer(Process, _Engine):
    def __init__(self, engine: Callable[[], Engine] = Engine) -> None:
        super().__init__(engine)
        self.ip, self.address = "127.0.0.1", ""
        self.is_open = self._owes_answer = False
        self.usage_when_closed: Usage | None = None

    def start(self, layout: Layout, slots: int, settings: dict[str, object]) -> Self:
        self.address = self.open(layout, slots, settings)
        self.recipe = layout, slots, settings | {"listen": self.address}
        self.is_open = True
        return self

    def stop(self) -> None:
        self.close()
        self.is_open = False

    def freeze_in_write(self, moment: Mishap) -> None:
        """Let its stalled writes go, and have it stop dead in the first of them."""
        self.child.begin("inject", Plan(), {moment: 1})
        wait_for("the server to post a write", self.child.is_frozen)
        self.is_frozen = self._owes_answer = True

    def thaw(self) -> None:
        super().thaw()
        if self._owes_answer:
            self.child.finish(PATIENCE_S)
        self._owes_answer = False

    def kill(self) -> None:
        super().kill()
        self.is_open = False
