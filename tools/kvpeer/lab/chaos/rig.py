"""A tier's real parts, each behind something that can make it fail."""

import threading
from functools import partial
from typing import Any

from kvpeer.lab.chaos.tap import Tap
from p2p import Settings, open_link, open_transport
from p2p.core.effects import Effect, Find
from p2p.threaded import ThreadedDriver
from tiering import Parts
from transports.faults import FaultyLink, FaultyTransport, Plan


class Rig:
    # These exist once a tier has been built from `parts`.
    tap: Tap
    link: FaultyLink
    transport: FaultyTransport

    def __init__(self) -> None:
        self.lock_s = 0.0  # How long a peer's request waits for the pool, as for an engine's lock.
        driver = partial(_DriverOfBusyEngine, self)
        self.parts = Parts(link=self._open_link, transport=self._open_transport, driver=driver)

    def _open_link(self, settings: Settings) -> Tap:
        self.link = FaultyLink(open_link(settings), Plan())
        self.tap = Tap(self.link)
        return self.tap

    def _open_transport(self, pool: memoryview, size: int, settings: Settings) -> FaultyTransport:
        self.transport = FaultyTransport(open_transport(pool, size, settings), Plan(), pool=pool)
        return self.transport


class _DriverOfBusyEngine(ThreadedDriver):
    def __init__(self, rig: Rig, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._rig = rig

    def _apply(self, effect: Effect) -> None:
        if isinstance(effect, Find) and self._rig.lock_s:
            threading.Timer(self._rig.lock_s, self.call, [partial(super()._apply, effect)]).start()
        else:
            super()._apply(effect)
