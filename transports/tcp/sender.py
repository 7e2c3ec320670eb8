"""The sending side: for each target, a queue of writes and a few streams that take from it.

A stream is a connection and a thread. Another is opened when writes wait, and an idle one closes,
so threads exist only for the peers that are being served.
"""

import socket
import threading
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from transports.address import IP, Address, find_ips, parse_ip, resolve_with_system
from transports.admission import awaited, listener
from transports.data import BLANK, Completion, Endpoint, Outcome, Write
from transports.descriptors import KEPT_FREE, TO_ATTACH, shortage
from transports.interfaces import is_here
from transports.sockets import Progress
from transports.tcp.connection import HEADER, Connection, Terms, blocks, digest

MAX_STREAMS = 4  # To one target. Each awaits its write's answer, so two leave a long link idle.
MAX_EXTRA_STREAMS = 16  # In all, beyond each target's first.
IDLE_S = 10.0
CLOSED = "the transport is closed"


@dataclass(slots=True, eq=False)
class _Stream:
    connection: Connection | None = None
    write: Write | None = None


@dataclass(slots=True, eq=False)
class _Target:
    address: Address
    origin: IP | None
    window: bytes  # Its metadata, so that no connection outlives the node that it was made for.
    has_work: threading.Condition
    progress: Progress = field(default_factory=Progress)
    queue: deque[Write] = field(default_factory=deque)
    streams: list[_Stream] = field(default_factory=list)
    is_leaving: bool = False


class TcpSender:
    def __init__(
        self,
        pool: memoryview,
        terms: Terms,
        sources: Sequence[IP | None],
        report: Callable[[Completion], None],
    ) -> None:
        self._pool, self._terms, self._sources, self._report = pool, terms, sources, report
        self._lock = threading.Lock()
        self._stream_ended = threading.Condition(self._lock)
        self._targets: dict[bytes, _Target] = {}
        self._is_closed = False

    def submit(self, write: Write) -> None:
        assert write.ticket
        window = write.target.metadata
        with self._lock:
            if self._is_closed:
                self._report(Completion(write.id, Outcome.REFUSED, CLOSED))
                return
            if window not in self._targets:
                address = replace(Address.parse(write.ticket.address), port=write.ticket.reach.port)
                origin, has_work = parse_ip(write.ticket.origin), threading.Condition(self._lock)
                self._targets[window] = _Target(address, origin, window, has_work)
            target = self._targets[window]
            target.is_leaving = False
            target.queue.append(write)
            target.has_work.notify()
            if self._needs_stream(target):
                stream = _Stream()
                run = partial(self._run, target, stream)
                threading.Thread(target=run, name="kvpeer-send", daemon=True).start()
                target.streams.append(stream)

    def moving(self) -> list[int]:
        """The writes to each target that bytes have lately reached."""
        ids: list[int] = []
        with self._lock:
            for target in self._targets.values():
                writes = [*target.queue, *(s.write for s in target.streams if s.write)]
                fds = (s.connection.raw.fileno() for s in target.streams if s.connection)
                if writes and target.progress.is_moving(fds):
                    ids += [write.id for write in writes]
        return ids

    def detach(self, endpoint: Endpoint) -> None:
        with self._lock:
            if target := self._targets.get(endpoint.metadata):
                target.is_leaving = True
                target.has_work.notify_all()

    def fence(self, write_ids: Collection[int]) -> None:
        with self._lock:
            for target in self._targets.values():
                fenced = [write for write in target.queue if write.id in write_ids]
                self._refuse(target, fenced, "fenced before it was sent")
                for stream in target.streams:
                    if stream.connection and stream.write and stream.write.id in write_ids:
                        stream.connection.cut()

    def close(self) -> None:
        """A thread that is still asking DNS has no write, and is left to end by itself."""
        with self._lock:
            self._is_closed = True
            streams = [stream for target in self._targets.values() for stream in target.streams]
            for target in self._targets.values():
                self._refuse(target, list(target.queue), CLOSED)
                target.is_leaving = True
                target.has_work.notify_all()
            for stream in streams:
                if stream.connection:
                    stream.connection.cut()
            self._stream_ended.wait_for(lambda: not any(s.connection for s in streams))

    def _needs_stream(self, target: _Target) -> bool:
        if len(target.queue) <= sum(stream.write is None for stream in target.streams):
            return False
        if not 0 < len(target.streams) < MAX_STREAMS:
            return not target.streams
        extras = sum(len(each.streams[1:]) for each in self._targets.values())
        return extras < MAX_EXTRA_STREAMS and not shortage(2 * KEPT_FREE)

    def _refuse(self, target: _Target, writes: list[Write], why: str) -> None:
        for write in writes:
            target.queue.remove(write)
            self._report(Completion(write.id, Outcome.REFUSED, why))

    def _run(self, target: _Target, stream: _Stream) -> None:
        while True:
            try:
                connection = self._dial(target, stream)
            except Exception as error:
                why = f"cannot reach the data port {target.address}: {error}"
                break
            while (write := self._next(target, stream)) and self._send(connection, stream, write):
                pass
            with self._lock:
                self._hang_up(stream)
                if not target.queue:
                    self._leave(target, stream)
                    return
        with self._lock:
            self._hang_up(stream)
            self._leave(target, stream)
            if not target.streams:
                self._refuse(target, list(target.queue), why)

    def _hang_up(self, stream: _Stream) -> None:
        if stream.connection:
            stream.connection.close()
            stream.connection = None
            self._stream_ended.notify_all()

    def _leave(self, target: _Target, stream: _Stream) -> None:
        target.streams.remove(stream)
        if not target.streams:
            del self._targets[target.window]

    def _next(self, target: _Target, stream: _Stream) -> Write | None:
        with self._lock:
            target.has_work.wait_for(lambda: target.queue or target.is_leaving, IDLE_S)
            stream.write = target.queue.popleft() if target.queue else None
            return stream.write

    def _send(self, connection: Connection, stream: _Stream, write: Write) -> bool:
        """Whether the connection is good for another."""
        assert write.ticket
        ticket, count, size = write.ticket, len(write.sources), write.target.block_len
        ending = Completion(write.id, Outcome.DONE)
        try:
            header = HEADER.pack(digest(ticket.id), ticket.start, count, size)
            if BLANK in write.sources:
                connection.send_write(header, [memoryview(bytearray(size))] * count)
            else:
                connection.send_write(header, blocks(self._pool, write.sources, size))
            connection.read(1)
        except Exception as error:
            ending = Completion(write.id, Outcome.BROKEN, f"over TCP: {error}")
        with self._lock:
            stream.write = None
            self._report(ending)
        return ending.outcome is Outcome.DONE and not connection.is_cut

    def _dial(self, target: _Target, stream: _Stream) -> Connection:
        """Try each of its IPs that is admitted, from each of ours, as the control link does."""
        if cause := shortage(TO_ATTACH):
            raise OSError(cause)
        admission, address, errors = self._terms.admission, target.address, []
        ips = [*find_ips(address, resolve_with_system), *filter(None, [target.origin])]
        for ip in dict.fromkeys(ips):
            party = listener((ip, address.port))
            if why := awaited(partial(admission.objection_to_dialling, party)):
                errors.append(OSError(why))
                continue
            fitting = [own for own in self._sources if own is None or own.version == ip.version]
            for source in [None] if is_here(ip) or not fitting else fitting:
                try:
                    return self._connect(stream, source, ip, address.port)
                except OSError as error:
                    errors.append(error)
        raise errors[0]

    def _connect(self, stream: _Stream, source: IP | None, ip: IP, port: int) -> Connection:
        with self._lock:
            self._hang_up(stream)
            if self._is_closed:
                raise OSError(CLOSED)
            raw = socket.socket(socket.AF_INET6 if ip.version == 6 else socket.AF_INET)
            stream.connection = connection = Connection(raw)
            if source:
                raw.bind((str(source), 0))
            raw.setblocking(False)
            with suppress(BlockingIOError):  # Begun under the lock, so that `close` can cut it.
                raw.connect((str(ip), port))
        connection.shake_hands(self._terms, is_dialler=True)
        return connection
