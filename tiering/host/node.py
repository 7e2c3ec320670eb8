"""A node that outlives its engines. It owns the pool, and each engine that attaches maps it."""

import fcntl
import os
import select
import socket
import stat
import threading
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, Self

import msgspec

from p2p import Layout, Status
from p2p.interface import TURN_KEYS, logger, printable
from tiering.host import messages as m
from tiering.host.channel import Channel, new_socket, packets
from tiering.host.guest import Guest
from tiering.host.keeper import Keeper, SharedTier

MAX_CONNECTIONS = 1024  # Each has two threads. A host has a few engines, with a few workers each.
HELLO_TIMEOUT_S = 10.0
MAX_EVENTS = 1 << 17  # Two for each handle. An engine that reads none of them is not served.
NUMA_NODES = Path("/sys/devices/system/node")


@dataclass(eq=False)
class _Attachment:
    hello: m.Hello
    guest: Guest = field(init=False)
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
        is_behind = self.events.qsize() >= m.MAX_EVICTIONS
        if not is_behind:
            is_whole = len(keys) <= TURN_KEYS and not self.missed_evictions
            self.events.put(m.Evicted(list(keys) if is_whole else None))
        self.missed_evictions = is_behind


class HostNode:
    def __init__(
        self,
        path: str | os.PathLike[str],
        capacity: int,
        layout: Layout | None = None,
        mode: int = 0o600,
        **settings: Any,
    ) -> None:
        """With no `layout` it takes the first engine's. Engines can attach after `start`."""
        self._lock = threading.Condition()  # It is notified when an engine attaches.
        self._attachments: set[_Attachment] = set()
        self._connections: set[socket.socket] = set()
        self._is_closed = False
        with ExitStack() as stack:
            self._listener = _listen(Path(path), mode, stack)
            # A page stays on the NUMA node that touches it first, so leave that to the workers.
            touch_pool = len(list(NUMA_NODES.glob("node[0-9]*"))) <= 1
            self._keeper = Keeper(capacity, layout, touch_pool=touch_pool, **settings)
            self._cleanup = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def tier(self) -> SharedTier:
        return self._keeper.tier

    def start(self) -> None:
        _spawn("listener", self._accept)

    def status(self) -> Status:
        return self._keeper.status()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for connection in (self._listener, *self._connections):
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
        self._keeper.close()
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
            _spawn("engine", self._serve, connection)

    def _serve(self, connection: socket.socket) -> None:
        calls = Channel(connection)
        try:
            connection.settimeout(HELLO_TIMEOUT_S)
            hello = m.read_hello(calls.receive())
            connection.settimeout(None)
            attachment = self._admit(hello, connection)
        except (EOFError, OSError, ValueError, RuntimeError, msgspec.DecodeError) as error:
            if not isinstance(error, EOFError):
                logger.warning("refused an engine: %s", printable(str(error), 1000))
                with suppress(OSError):
                    calls.send(m.encode(m.Refusal(str(error))))
        else:
            self._attend(attachment, calls)
        with self._lock:
            self._connections.remove(connection)
        connection.close()

    def _await_engine(self, group: str, connection: socket.socket) -> _Attachment:
        while not _has_hung_up(connection, 0):
            for attachment in self._attachments:
                if attachment.is_live_engine and attachment.hello.group == group:
                    return attachment
            self._lock.wait(HELLO_TIMEOUT_S / 10)
        raise EOFError

    def _admit(self, hello: m.Hello, connection: socket.socket) -> _Attachment:
        if hello.version != m.VERSION:
            raise ValueError(f"it speaks version {hello.version}, and the node {m.VERSION}")
        with self._lock:
            engine = self._await_engine(hello.group, connection) if hello.is_worker else None
            self._keeper.settle(hello.layout)
            try:
                if not hello.is_worker:
                    self.tier.admit(hello.layout)
            except ValueError as error:
                raise ValueError(
                    f"the node holds another model: {error}. Restart the node to change "
                    f"its model{', with another --disk' * bool(self.tier.settings.disk)}, or give "
                    "this one a node of its own, with another --socket"
                ) from None
            new, tier = _Attachment(hello), self.tier
            new.guest = Guest(tier, tier.pool, new.events.put, lambda: self._engines() == 1)
            new.writers.add(new)
            if engine:
                engine.writers.add(new)
                new.incarnation = engine.incarnation
            self._attachments.add(new)
            tier.count_engines(self._engines())
            tier.on_evicted = self._tell_of_evicted
            self._lock.notify_all()
        return new

    def _engines(self) -> int:
        return sum(attachment.is_live_engine for attachment in list(self._attachments))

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
        tier, guest = self.tier, attachment.guest
        try:
            ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            _spawn("events", self._send_events, attachment, Channel(ours))
            with theirs:
                welcome = m.Welcome(
                    attachment.incarnation,
                    tier.address,
                    tier.num_slots,
                    tier.layout.block_bytes,
                    tier.settings,
                )
                socket.send_fds(
                    calls.socket, packets(m.encode(welcome)), [tier.fd, theirs.fileno()]
                )
            while attachment.events.qsize() < MAX_EVENTS:
                request = m.read_request(calls.receive())
                if isinstance(request, m.Mapped):
                    self._tell_of_worker(attachment, attachment.hello.is_worker)
                value = guest.handle(request)
                if request.serial:
                    calls.send(m.encode(m.Reply(request.serial, value)))
            raise ValueError("it does not read its events")
        except (EOFError, BrokenPipeError, ConnectionResetError):
            pass
        except Exception as error:
            if not self._is_closed:
                logger.warning("stopped serving an engine: %s", printable(str(error)))
            attachment.events.put(m.Refusal(str(error)[:400]))
        with self._lock:
            attachment.is_served = False
            for writer in attachment.writers:  # Each hangs up once its copies have ended.
                writer.events.put(None)
        guest.stop_work()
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
                    if not self._is_closed:  # Then it was our own shutdown that hung up.
                        attachment.guest.release_all()
            self.tier.count_engines(self._engines())

    def _send_events(self, attachment: _Attachment, events: Channel) -> None:
        beat_s = self.tier.settings.stall_timeout_s / m.BEATS_PER_STALL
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
