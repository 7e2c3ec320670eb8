"""An engine's connection to one run of its node.

A caller sends its request and reads the reply itself, which saves a hop between threads. Results
and signs of life come on a second socket, which `listen` reads.

Closing the connection tells the node that this process no longer writes to its slots. So a node
that is only silent is never hung up on: requests fail at once until it speaks again.
"""

import math
import select
import socket
import struct
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

import msgspec

from p2p import Reason
from p2p.interface import Cause, logger, printable
from tiering.host import messages as m
from tiering.host.channel import Channel, packets

NO_NODE = Cause(Reason.UNREACHABLE, "this host's node is not running")
SILENT_NODE = Cause(Reason.STALLED, "this host's node has gone silent")
_AT_ONCE = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)  # Combining flags takes a microsecond.


class Handle:
    """Names something that the node keeps for us. Dropping it releases that."""

    __slots__ = ("__weakref__", "connection", "id")

    def __init__(self, connection: "NodeConnection | None", id: int = 0) -> None:
        self.connection, self.id = connection, id


class NodeConnection:
    def __init__(self, calls: Channel, events: Channel, welcome: m.Welcome) -> None:
        self._calls, self._events, self.welcome = calls, events, welcome
        self._stall_s = welcome.settings.stall_timeout_s
        self.trouble: Cause | None = None
        self.workers = 0  # Of this engine's group.
        self.evictions: deque[m.Evicted] = deque()  # If it asked for them.
        self._heard_at = time.monotonic()
        self._lock = threading.Lock()
        self._serials = count(1)
        # The kernel's own limit on a read saves a call to `poll` for each reply.
        beat_us = divmod(max(int(1e6 * self._stall_s / m.BEATS_PER_STALL), 1), 1_000_000)
        calls.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", *beat_us))
        self._unsent: deque[m.Request] = deque()  # They must arrive, and can arrive twice.
        self._handles: dict[int, weakref.ref[Handle]] = {}
        self._dropped: deque[_Reference] = deque()
        self._leases: set[int] = set()
        self._listeners: dict[int, Callable[[m.Event | Cause], bool]] = {}

    @property
    def holds_slots(self) -> bool:
        """Whether some caller may still touch slots that this node gave it."""
        with self._lock:
            self._notice_dropped()
        return bool(self._leases)

    # From any thread

    def new_handle(self, is_lease: bool = False) -> Handle:
        handle = Handle(self, next(self._serials))
        reference = _Reference(handle, self._dropped.append)
        reference.id = handle.id
        self._handles[handle.id] = reference
        if is_lease:
            self._leases.add(handle.id)
        if self.trouble:  # Checked last, so that `holds_slots` cannot miss a lease that works.
            self._forget(handle.id)
            return Handle(None)
        return handle

    def expect(self, handle: Handle, listener: Callable[[m.Event | Cause], bool]) -> None:
        """It hears of the handle's events, or of trouble, until it returns True."""
        self._listeners[handle.id] = listener

    def release(self, handle: Handle) -> None:
        if handle.id in self._handles:
            self._unsent.append(m.ReleaseHandle(0, handle.id))
            self._forget(handle.id)
            self.flush()

    def post(self, request: m.Request) -> None:
        """Send it now, or when the node is back."""
        self._unsent.append(request)
        self.flush()

    def flush(self) -> None:
        with self._lock:
            self._try_to_flush()

    def tell(self, request: m.Request) -> bool:
        """False if it could not be sent."""
        with self._lock, suppress(_GaveUp):
            self._flush(began_at := time.monotonic())
            self._send(request, began_at)
            return True
        return False

    def call(self, request: m.Request) -> Any:
        """The node's answer, or None if it is gone or silent."""
        with self._lock:
            return self._exchange(request)

    def fail(self, handle: Handle) -> None:
        """Its request was not sent, so no event will come."""
        if listener := self._listeners.pop(handle.id, None):
            listener(self.trouble or SILENT_NODE)

    def interrupt(self) -> None:
        with suppress(OSError):
            self._events.socket.shutdown(socket.SHUT_RD)

    def close(self) -> None:
        """Only once nothing in this process can write to the node's memory."""
        with self._lock:
            self._calls.socket.close()

    # On the attachment's own thread

    def listen(self) -> None:
        """Until the node has gone, or will serve us no more."""
        readable = select.poll()
        readable.register(self._events.socket, select.POLLIN)
        try:
            while True:
                if not readable.poll(None if self.trouble else 1000 * self._stall_s):
                    logger.warning("%s, so prompts are recomputed", SILENT_NODE.detail)
                    self._fail_all(SILENT_NODE)
                elif message := self._events.receive_packet():
                    self._heard_at, self.trouble = time.monotonic(), None
                    self._hear(m.read_event(message))
        except (EOFError, OSError, msgspec.DecodeError):
            pass
        finally:
            self._fail_all(NO_NODE)
            self._events.socket.close()

    def _hear(self, event: m.Event) -> None:
        if isinstance(event, m.Refusal):
            logger.warning("the node stopped serving this engine: %s", printable(event.problem))
            raise EOFError
        if isinstance(event, m.Alive):
            self.workers = event.workers
        elif isinstance(event, m.Evicted):
            if len(self.evictions) >= m.MAX_EVICTIONS:
                self.evictions.clear()
                event.keys = None
            self.evictions.append(event)
        elif (listener := self._listeners.get(event.handle)) and listener(event):
            self._listeners.pop(event.handle, None)
        if (self._unsent or self._dropped) and self._lock.acquire(blocking=False):
            self._try_to_flush()
            self._lock.release()

    def _fail_all(self, trouble: Cause) -> None:
        self.trouble = trouble
        while self._listeners:
            with suppress(KeyError):
                id, listener = self._listeners.popitem()
                self._unsent.append(m.Cancel(0, id))
                listener(trouble)

    # Under the lock

    def _exchange(self, request: m.Request) -> Any:
        began_at, request.serial = time.monotonic(), next(self._serials)
        try:
            if self._unsent or self._dropped:
                self._flush(began_at)
            self._send(request, began_at)
            while (reply := self._read_reply()) is None or reply.serial != request.serial:
                self._wait_ms(began_at)
        except _GaveUp:
            return None
        return reply.value

    def _try_to_flush(self) -> None:
        try:  # noqa: SIM105 (`suppress` costs a microsecond, and every release comes here)
            self._flush(-math.inf)
        except _GaveUp:
            pass

    def _flush(self, began_at: float) -> None:
        if self._dropped:
            self._notice_dropped()
        while self._unsent:
            self._send(self._unsent[0], began_at)
            self._unsent.popleft()

    def _send(self, request: m.Request, began_at: float) -> None:
        """With no time at which it began, it does not wait."""
        if self.trouble:
            raise _GaveUp
        for packet in packets(m.encode(request)):
            while True:
                try:
                    self._calls.socket.send(packet, _AT_ONCE)
                    break
                except BlockingIOError:
                    self._await_room(began_at)
                except OSError:
                    raise _GaveUp from None

    def _await_room(self, began_at: float) -> None:
        if began_at == -math.inf:
            raise _GaveUp
        either = select.poll()
        either.register(self._calls.socket, select.POLLIN | select.POLLOUT)
        if any(event & select.POLLIN for _, event in either.poll(self._wait_ms(began_at))):
            self._read_reply()  # Nobody waits for it, but the node waits to send it.

    def _read_reply(self) -> m.Reply | None:
        try:
            message = self._calls.receive_packet()
            return m.read_reply(message) if message else None
        except BlockingIOError:
            return None  # It is time to see whether the node has gone silent.
        except msgspec.DecodeError:
            return None  # The rest of one whose reader was interrupted.
        except (EOFError, OSError):
            raise _GaveUp from None

    def _wait_ms(self, began_at: float) -> float:
        """A node that is only busy keeps saying that it is alive."""
        left_s = max(began_at, self._heard_at) + self._stall_s - time.monotonic()
        if self.trouble or left_s <= 0:
            raise _GaveUp
        return 1000 * min(left_s, self._stall_s / m.BEATS_PER_STALL)

    def _notice_dropped(self) -> None:
        while self._dropped:
            self._unsent.append(m.ReleaseHandle(0, id := self._dropped[0].id))
            self._forget(id)
            self._dropped.popleft()

    def _forget(self, id: int) -> None:
        self._leases.discard(id)
        self._handles.pop(id, None)


class _Reference(weakref.ref[Handle]):
    id = 0  # No handle has this one, should Ctrl-C come before its own is set.


class _GaveUp(Exception):
    pass
