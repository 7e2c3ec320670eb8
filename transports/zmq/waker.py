"""Waking a sleeping link from any thread, or from a finalizer, without a lock."""

import ctypes
import os
import weakref

# Unlike `os.eventfd_write`, this keeps the GIL, which a busy engine would take 5 ms to give back.
_eventfd_write = ctypes.PyDLL(None).eventfd_write
_eventfd_write.argtypes = [ctypes.c_int, ctypes.c_uint64]


class _EventFd:
    """Closes with its last reference, so a wake that races `close` cannot hit a reused number."""

    def __init__(self) -> None:
        self.fd = os.eventfd(0)
        weakref.finalize(self, os.close, self.fd).atexit = False


class Waker:
    def __init__(self) -> None:
        event = _EventFd()
        self.fd = event.fd
        self._event: _EventFd | None = event

    def wake(self) -> None:
        event = self._event
        if event is not None:
            _eventfd_write(event.fd, 1)

    def close(self) -> None:
        self._event = None
