"""Stands between the transport and NIXL or a socket, to count handles and to make calls fail.

The fault wrappers sit above a transport, so they cannot show what it does when NIXL lets it down.
"""

import signal
import threading
import weakref
from collections import Counter
from enum import StrEnum, auto
from typing import Any

from transports.nixl.bindings import load_bindings
from transports.tcp.connection import Connection


class Mishap(StrEnum):
    PREPARE_RAISES = auto()  # Before the write has a handle.
    POST_RAISES = auto()
    POST_RETURNS_ERROR = auto()
    RELEASE_RAISES = auto()
    FREEZE_BEFORE_POST = auto()  # The whole process stops, with every byte of the write to come.
    FREEZE_AFTER_POST = auto()  # On TCP, with part of it sent.


class NixlSpy:
    """It patches the bindings, so a process has only one."""

    def __init__(self) -> None:
        self.api = load_bindings()
        self.fired: Counter[str] = Counter()
        self.agents_opened = self.posts = 0
        self._agents: weakref.WeakSet[_Agent] = weakref.WeakSet()
        self._lock = threading.Lock()
        self._pending: Counter[Mishap] = Counter()
        self._open_real_agent = self.api.nixlAgent
        self.api.nixlAgent = self._open_agent
        send_write = Connection.send_write

        def send_or_freeze(self_: Connection, header: bytes, buffers: list[memoryview]) -> None:
            self.posts += 1
            self.freeze_on(Mishap.FREEZE_BEFORE_POST)
            half = len(buffers) // 2
            send_write(self_, header, buffers[:half])
            self.freeze_on(Mishap.FREEZE_AFTER_POST)
            self_.send(buffers[half:])

        Connection.send_write = send_or_freeze  # type: ignore[method-assign,assignment]

    @property
    def open_handles(self) -> int:
        with self._lock:
            return sum(len(agent.handles) for agent in self._agents)

    def arm(self, mishaps: dict[Mishap, int]) -> None:
        """Each mishap happens at its next so many chances."""
        with self._lock:
            self._pending = Counter(mishaps)

    def strikes(self, mishap: Mishap) -> bool:
        with self._lock:
            if self._pending[mishap] <= 0:
                return False
            self._pending[mishap] -= 1
            self.fired[mishap] += 1
            return True

    def freeze_on(self, mishap: Mishap) -> None:
        if self.strikes(mishap):
            signal.raise_signal(signal.SIGSTOP)

    def _open_agent(self, *arguments: object) -> "_Agent":
        agent = _Agent(self, self._open_real_agent(*arguments))
        with self._lock:
            self._agents.add(agent)
            self.agents_opened += 1
        return agent


class _Agent:
    """Holds the only reference to a real agent, which must die when the transport drops this."""

    def __init__(self, spy: NixlSpy, real: Any) -> None:
        self._spy, self._real = spy, real
        self.handles: set[int] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def makeXferReq(self, *arguments: object) -> int:
        self._raise_on(Mishap.PREPARE_RAISES)
        handle: int = self._real.makeXferReq(*arguments)
        self.handles.add(handle)
        return handle

    def postXferReq(self, *arguments: object) -> Any:
        self._raise_on(Mishap.POST_RAISES)
        if self._spy.strikes(Mishap.POST_RETURNS_ERROR):
            return self._spy.api.NIXL_ERR_BACKEND
        self._spy.posts += 1
        self._spy.freeze_on(Mishap.FREEZE_BEFORE_POST)
        try:
            return self._real.postXferReq(*arguments)
        finally:
            self._spy.freeze_on(Mishap.FREEZE_AFTER_POST)

    def releaseXferReq(self, handle: int) -> None:
        self._raise_on(Mishap.RELEASE_RAISES)
        self._real.releaseXferReq(handle)
        self.handles.remove(handle)

    def _raise_on(self, mishap: Mishap) -> None:
        if self._spy.strikes(mishap):
            raise RuntimeError(f"injected fault: {mishap}")
