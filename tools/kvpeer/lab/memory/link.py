"""A `ControlLink` inside one process."""

import contextlib
import errno
import queue
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kvpeer.lab.memory.steps import Steps
from transports.admission import Admission
from transports.control import MAX_FRAME_BYTES, Loss, Lost, Received

_BATCH_FRAMES = 256


@dataclass(slots=True, eq=False)
class _Connection:
    peer: str
    target: "MemoryLink | None"  # Whoever listened at the time of the dial.
    frames: deque[bytes] = field(default_factory=deque)
    broken: bool = False
    hung_up: bool = False


class MemoryLink:
    """Made by `MemoryNetwork.link`."""

    def __init__(
        self, steps: Steps, listeners: dict[str, "MemoryLink"], address: str, aliases: Sequence[str]
    ) -> None:
        self.on_wake: Callable[[], None] = lambda: None  # For a simulator, which cannot `wait`.
        self.admission = Admission()  # Everyone in the process is heard.
        self._steps = steps
        self._listeners = listeners
        self._names = [address, *aliases]
        self._connections: dict[str, _Connection] = {}
        self._inbox: deque[Received | Lost] = deque()
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()  # Safe to use in a finalizer.
        self._closed = False
        with steps.lock:
            for name in self._names:
                if name in listeners:
                    raise OSError(errno.EADDRINUSE, f"cannot listen on {name}: it is in use")
            listeners.update(dict.fromkeys(self._names, self))

    @property
    def address(self) -> str:
        return self._names[0]

    @property
    def has_news(self) -> bool:
        """Whether `receive` has something, for a simulator, which cannot `wait`."""
        return bool(self._inbox)

    def send(self, peer: str, frame: bytes) -> None:
        with self._steps.lock:
            if self._closed:
                return
            if peer not in self._connections:
                self._connections[peer] = _Connection(peer, self._listeners.get(peer))
            connection = self._connections[peer]
            connection.hung_up = False
            if len(frame) > MAX_FRAME_BYTES:
                self._break(connection, Loss.DROPPED, "a frame is over the size limit")
            elif not connection.broken:
                connection.frames.append(frame)
                # A step delivers the oldest frame, so order holds however steps are shuffled.
                self._steps.add(self, connection.target, lambda: self._deliver_oldest(connection))

    def hang_up(self, peer: str) -> None:
        with self._steps.lock:
            connection = self._connections.get(peer)
            if connection is None:
                return
            connection.hung_up = True
            if connection.broken:
                self._inbox = deque(
                    news for news in self._inbox if isinstance(news, Received) or news.peer != peer
                )
            if not connection.frames:
                self._forget(connection)

    def receive(self) -> list[Received | Lost]:
        with self._steps.lock:
            batch = [self._inbox.popleft() for _ in range(min(len(self._inbox), _BATCH_FRAMES))]
            for news in batch:
                if isinstance(news, Lost):
                    del self._connections[news.peer]
            return batch

    def wait(self, timeout_s: float | None) -> None:
        if not self._inbox and not self._closed:
            with contextlib.suppress(queue.Empty):
                self._wakes.get(timeout=None if timeout_s is None else max(0.0, timeout_s))

    def wake(self) -> None:
        if self._wakes.empty():
            self._wakes.put(None)
        self.on_wake()

    def close(self) -> None:
        """Frames already sent are still delivered. Call `MemoryNetwork.cut` first for a crash."""
        with self._steps.lock:
            if self._closed:
                return
            self._closed = True
            for peer in list(self._connections):
                self.hang_up(peer)
            self._inbox.clear()
            for name in self._names:
                del self._listeners[name]
            for dialler in dict.fromkeys(self._listeners.values()):
                dialler._notice_later(closed=self)

    def lose_connections_to(self, target: "MemoryLink") -> None:
        with self._steps.lock:
            for connection in list(self._connections.values()):
                if connection.target is target:
                    self._break(connection, Loss.DROPPED, "the connection closed")

    def _notice_later(self, closed: "MemoryLink") -> None:
        if any(connection.target is closed for connection in self._connections.values()):
            self._steps.add(closed, self, lambda: self.lose_connections_to(closed))

    def _deliver_oldest(self, connection: _Connection) -> None:
        if connection.broken:
            return
        if connection.target is None:
            self._break(connection, Loss.REFUSED, "connection refused")
        elif connection.target._closed:
            self._break(connection, Loss.DROPPED, "the connection closed")
        else:
            connection.target._tell(Received(self.address, connection.frames.popleft()))
            if connection.hung_up and not connection.frames:
                self._forget(connection)

    def _break(self, connection: _Connection, loss: Loss, detail: str) -> None:
        """A broken connection swallows frames until the caller has received its loss."""
        if connection.hung_up:
            self._forget(connection)
        elif not connection.broken:
            self._tell(Lost(connection.peer, loss, detail))
        connection.broken = True
        connection.frames.clear()

    def _forget(self, connection: _Connection) -> None:
        del self._connections[connection.peer]

    def _tell(self, news: Received | Lost) -> None:
        self._inbox.append(news)
        self.wake()
