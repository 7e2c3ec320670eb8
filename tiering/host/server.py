"""The socket through which a host's engines attach to its node, and map its memory."""

import fcntl
import os
import select
import socket
import stat
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Self

import msgspec

from p2p import Settings, open_transport
from p2p.interface import ID_BYTES, TURN_KEYS, RateLimitedLog, logger, printable
from tiering.host import messages as m
from tiering.host.channel import Channel, new_socket, packets
from tiering.host.engine import AttachedEngine
from tiering.node.local import LocalClient
from tiering.node.node import Node
from tiering.node.parts import Parts

MAX_CONNECTIONS = 1024  # Each has two threads. A host has a few engines, with a few workers each.
HELLO_TIMEOUT_S = 10.0
MAX_EVENTS = 1 << 17  # Two for each handle. An engine that reads none of them is not served.
NUMA_NODES = Path("/sys/devices/system/node")


@dataclass(eq=False)
class _Attachment:
    hello: m.Attach
    engine: AttachedEngine = field(init=False)  # A worker has its engine's.
    events: SimpleQueue[m.Event | None] = field(default_factory=SimpleQueue)
    # Its own connection and its workers'. When the last has closed, nothing writes for it.
    writers: set["_Attachment"] = field(default_factory=set)
    incarnation: str = field(default_factory=lambda: uuid.uuid4().hex)  # A worker has its engine's.
    is_served: bool = True
    has_mapped: bool = False  # Only a worker says so.
    missed_evictions: bool = False

    @property
    def is_live_engine(self) -> bool:
        return self.is_served and not self.hello.is_worker

    def alive(self) -> m.Alive:
        return m.Alive(sum(writer.has_mapped for writer in list(self.writers)))

    def hear_of_evicted(self, keys: Sequence[bytes]) -> None:
        id = self.engine.client.model.id
        keys = [key[ID_BYTES:] for key in keys if key.startswith(id)]
        is_behind = self.events.qsize() >= m.MAX_EVICTIONS
        if not is_behind and (keys or self.missed_evictions):
            is_whole = len(keys) <= TURN_KEYS and not self.missed_evictions
            self.events.put(m.Evicted(list(keys) if is_whole else None))
        self.missed_evictions = is_behind and bool(keys or self.missed_evictions)


class HostServer:
    def __init__(
        self, path: str | os.PathLike[str], capacity: int, settings: Settings, mode: int = 0o600
    ) -> None:
        """It takes the socket before it opens its `node`, and serves nobody until `start`."""
        self._log = RateLimitedLog()
        self._lock = threading.Condition()  # It is notified when an engine attaches.
        self._attachments: set[_Attachment] = set()
        self._connections: set[socket.socket] = set()
        self._is_closed = False
        with ExitStack() as stack:
            self._listener = _listen(Path(path), mode, stack)
            # A page stays on the NUMA node that touches it first, so leave that to the workers.
            touch_pool = len(list(NUMA_NODES.glob("node[0-9]*"))) <= 1
            parts = Parts(transport=partial(open_transport, touch_pool=touch_pool))
            self.node = stack.enter_context(Node(capacity, settings, parts, has_socket=True))
            self._cleanup = stack.pop_all()
        self.node.models.on_evicted = self._tell_of_evicted

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def start(self) -> None:
        self.node.start()
        _spawn("listener", self._accept)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for connection in (self._listener, *self._connections):
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
        self._cleanup.close()

    def _accept(self) -> None:
        pause = threading.Event()
        while not self._is_closed:
            try:
                connection, _ = self._listener.accept()
            except OSError as error:
                if not self._is_closed:
                    logger.warning("cannot accept an engine: %s", error)
                    pause.wait(HELLO_TIMEOUT_S / 10)
                continue
            with self._lock:
                if self._is_closed or len(self._connections) >= MAX_CONNECTIONS:
                    connection.close()
                    continue
                self._connections.add(connection)
            try:
                _spawn("engine", self._serve, connection)
            except RuntimeError as error:  # The engine tries again.
                self._log.warn(time.monotonic(), "cannot serve an engine", str(error))
                self._hang_up(connection)

    def _serve(self, connection: socket.socket) -> None:
        calls = Channel(connection)
        try:
            connection.settimeout(HELLO_TIMEOUT_S)
            hello = self._read_hello(calls.receive())
            connection.settimeout(None)
            attachment = self._admit(hello, connection)
        except (EOFError, OSError, ValueError, RuntimeError, msgspec.DecodeError) as error:
            if not isinstance(error, EOFError):
                self._log.warn(time.monotonic(), "refused an engine", str(error))
                with suppress(OSError):
                    calls.send(m.encode(m.Refusal(str(error), isinstance(error, _Unfit))))
        else:
            self._attend(attachment, calls)
        self._hang_up(connection)

    def _hang_up(self, connection: socket.socket) -> None:
        with self._lock:
            self._connections.remove(connection)
        connection.close()

    def _read_hello(self, message: bytes) -> m.Attach:
        """Another release gets no answer, which every release takes for a node that is away."""
        if (version := m.read_version(message).version) != m.VERSION:
            why = f"it speaks version {version}, and the node {m.VERSION}"
            self._log.warn(time.monotonic(), "an engine runs another release", why)
            raise EOFError
        return m.read_hello(message)

    def _await_engine(self, group: str, connection: socket.socket) -> _Attachment:
        while not _has_hung_up(connection, 0):
            for attachment in self._attachments:
                if attachment.is_live_engine and attachment.hello.group == group:
                    return attachment
            self._lock.wait(HELLO_TIMEOUT_S / 10)
        raise EOFError

    def _admit(self, hello: m.Attach, connection: socket.socket) -> _Attachment:
        new = _Attachment(hello)
        new.writers.add(new)
        if not hello.is_worker:
            try:
                client = LocalClient(self.node, hello.layout)
            except ValueError as error:
                raise _Unfit(f"the node cannot serve this model: {error}") from None
            new.engine = AttachedEngine(client, new.events.put)
            logger.info("an engine has attached, with %s", hello.layout.title)
        with self._lock:
            if hello.is_worker:
                owner = self._await_engine(hello.group, connection)
                owner.writers.add(new)
                new.engine, new.incarnation = owner.engine, owner.incarnation
            self._attachments.add(new)
            self._lock.notify_all()
        return new

    def _tell_of_evicted(self, keys: Sequence[bytes]) -> None:
        for attachment in list(self._attachments):
            if attachment.hello.wants_evictions and attachment.is_live_engine:
                attachment.hear_of_evicted(keys)

    def _tell_of_worker(self, worker: _Attachment, has_mapped: bool) -> None:
        with self._lock:
            worker.has_mapped = has_mapped
            for engine in self._attachments:
                if engine.is_live_engine and worker in engine.writers:
                    engine.events.put(engine.alive())

    def _attend(self, attachment: _Attachment, calls: Channel) -> None:
        engine, is_worker = attachment.engine, attachment.hello.is_worker
        client, is_welcomed = engine.client, False
        try:
            client.await_peering()
            ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            _spawn("events", self._send_events, attachment, Channel(ours))
            with theirs:
                slots, size = client.memory.shape
                welcome = m.Welcome(
                    attachment.incarnation, client.address, slots, size, client.settings
                )
                fds = [self.node.fd, theirs.fileno()]
                socket.send_fds(calls.socket, packets(m.encode(welcome)), fds)
                is_welcomed = True
            while attachment.events.qsize() < MAX_EVENTS:
                request = m.read_request(calls.receive())
                if isinstance(request, m.Mapped):
                    self._tell_of_worker(attachment, is_worker)
                value = None if is_worker else engine.handle(request)
                if request.serial:
                    calls.send(m.encode(m.Reply(request.serial, value)))
            raise ValueError("it does not read its events")
        except (EOFError, BrokenPipeError, ConnectionResetError):
            pass
        except Exception as error:
            if not self._is_closed:
                logger.warning("stopped serving an engine: %s", printable(str(error)))
            attachment.events.put(refusal := m.Refusal(str(error)[:400]))
            if not is_welcomed:  # It has no socket for events, and would wait for ever.
                with suppress(OSError):
                    calls.send(m.encode(refusal))
        with self._lock:
            attachment.is_served = False
            for writer in attachment.writers:  # Each hangs up once its copies have ended.
                writer.events.put(None)
        if not is_worker:
            engine.stop_work()
        self._tell_of_worker(attachment, has_mapped=False)
        # An empty packet reads like the end, and a sender of nonsense may still be writing.
        _has_hung_up(calls.socket, None)
        self._gone(attachment)

    def _gone(self, gone: _Attachment) -> None:
        with self._lock:
            for attachment in list(self._attachments):
                attachment.writers.discard(gone)
                if not attachment.writers:
                    self._attachments.remove(attachment)
                    # Once closed, it was our own shutdown that hung up.
                    if not (self._is_closed or attachment.hello.is_worker):
                        attachment.engine.release_all()
        if not gone.hello.is_worker:
            gone.engine.client.close()
            logger.info("an engine has left, with %s", gone.engine.client.layout.title)

    def _send_events(self, attachment: _Attachment, events: Channel) -> None:
        beat_s = self.node.settings.stall_timeout_s / m.BEATS_PER_STALL
        with events.socket, suppress(OSError):
            while True:
                try:
                    event = attachment.events.get(timeout=beat_s)
                except Empty:
                    event = attachment.alive()
                    if attachment.missed_evictions:
                        attachment.hear_of_evicted(())
                if event is None:
                    return
                events.send(m.encode(event))


class _Unfit(ValueError):
    """The node's settings leave no room for an engine's blocks."""


def _listen(path: Path, mode: int, stack: ExitStack) -> socket.socket:
    try:
        # A killed node leaves its socket behind. The lock tells that from a node that is frozen.
        lock = os.open(f"{path}.lock", os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
        stack.callback(os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with suppress(FileNotFoundError):
            if not stat.S_ISSOCK(path.lstat().st_mode):
                raise ValueError(f"{path} exists, and is not a socket")
            path.unlink()
        listener = stack.enter_context(new_socket())
        listener.bind(os.fspath(path))
        stack.callback(_unlink_if_ours, path, path.lstat())
        path.chmod(mode)  # Nobody can connect until it listens.
        listener.listen(MAX_CONNECTIONS)
    except BlockingIOError:
        raise ValueError(f"another node is serving {path}") from None
    except OSError as error:
        raise ValueError(f"cannot listen at {path}: {error.strerror or error}") from None
    return listener


def _unlink_if_ours(path: Path, ours: os.stat_result) -> None:
    """Its folder may have been cleared, and another node started there."""
    with suppress(FileNotFoundError):
        if os.path.samestat(path.lstat(), ours):
            path.unlink()


def _has_hung_up(connection: socket.socket, wait_ms: int | None) -> bool:
    hang_up = select.poll()
    hang_up.register(connection, select.POLLHUP)
    return bool(hang_up.poll(wait_ms))


def _spawn(name: str, run: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=run, args=arguments, name=f"kvpeer-{name}", daemon=True).start()
