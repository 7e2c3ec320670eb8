"""A value that one thread gives and others wait for.

A `Future` guards its state with a lock that Ctrl-C can leave held, and the driver would then wait
on it for ever. This shares no lock.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from transports.log import logger

T = TypeVar("T")


class Promise(Generic[T]):
    __slots__ = ("_callbacks", "_values")

    def __init__(self) -> None:
        self._values: tuple[T, ...] = ()
        self._callbacks: list[Callable[[T], object]] = []

    @property
    def is_set(self) -> bool:
        return bool(self._values)

    def set(self, value: T) -> None:
        self._values += (value,)
        self._run_callbacks()

    def then(self, callback: Callable[[T], object]) -> None:
        self._callbacks.append(callback)
        if self._values:
            self._run_callbacks()

    def wait(self, timeout_s: float | None = None) -> T:
        """Raises `TimeoutError`."""
        if not self._values and (timeout_s is None or timeout_s > 0):
            gate = threading.Lock()
            gate.acquire()

            def open_gate(_: T) -> None:
                gate.release()

            self.then(open_gate)
            if not gate.acquire(timeout=-1 if timeout_s is None else timeout_s):
                with suppress(ValueError):  # It was set just now.
                    self._callbacks.remove(open_gate)
        if not self._values:
            raise TimeoutError
        return self._values[0]

    def _run_callbacks(self) -> None:
        while True:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                return
            try:
                callback(self._values[0])
            except Exception:
                logger.exception("a callback raised")
