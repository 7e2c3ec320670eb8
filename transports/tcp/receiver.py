"""The receiving side: one port, a thread for each connection, and the slots that are expected."""

import socket
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from transports import forks
from transports.address import IP
from transports.admission import awaited, caller
from transports.descriptors import name_of
from transports.log import logger
from transports.paths import Expect
from transports.sockets import End, ends_of
from transports.tcp.connection import HEADER, LANDED, Connection, Terms, blocks, digest

MAX_WAITING = 64  # Connections that are not yet admitted.
MAX_CONNECTIONS = 1024
_ACCEPT_AGAIN_S = 0.05  # When descriptors have run out.


@dataclass(slots=True, eq=False)
class _Round:
    expect: Expect
    begun: bytearray  # A flag for each slot.


class TcpReceiver:
    def __init__(self, pool: memoryview, listener: socket.socket, terms: Terms) -> None:
        self._pool, self._listener, self._terms = pool, listener, terms
        self._changed = threading.Condition()
        self._rounds: dict[bytes, _Round] = {}
        self._connections: set[Connection] = set()
        self._waiting: dict[Connection, IP] = {}  # The oldest first.
        self._filling: dict[Connection, bytes] = {}  # Those that may change the pool, and for whom.
        self._is_closed = False
        with forks.held_off():
            forks.keep_from_children(self, {listener.fileno(): name_of(listener.fileno())})
        self._acceptor = threading.Thread(target=self._accept, name="kvpeer-accept", daemon=True)
        self._acceptor.start()

    def expect(self, expect: Expect) -> None:
        self._rounds[digest(expect.ticket)] = _Round(expect, bytearray(len(expect.slots)))

    def revoke(self, ticket: str) -> None:
        """It waits only for threads that have been woken, and never for a peer."""
        name = digest(ticket)
        with self._changed:
            self._rounds.pop(name, None)
            for connection, filling in self._filling.items():
                if filling == name:
                    connection.cut()
            self._changed.wait_for(lambda: name not in self._filling.values())

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._listener.shutdown(socket.SHUT_RDWR)
        self._acceptor.join()
        with self._changed:
            self._rounds.clear()
            for connection in self._connections:
                connection.cut()
            self._changed.wait_for(lambda: not self._connections)
        with forks.held_off():
            self._listener.close()
            forks.forget(self)

    def _accept(self) -> None:
        while not self._is_closed:
            try:
                raw, _ = self._listener.accept()
                if (ends := ends_of(raw.fileno())) and len(self._connections) < MAX_CONNECTIONS:
                    self._take(Connection(raw), ends)
                else:
                    raw.close()
            except (OSError, RuntimeError):  # No descriptor or thread is left, or it has closed.
                time.sleep(0 if self._is_closed else _ACCEPT_AGAIN_S)

    def _take(self, connection: Connection, ends: tuple[End, End]) -> None:
        with self._changed:
            threading.Thread(
                target=self._serve, args=(connection, ends), name="kvpeer-receive", daemon=True
            ).start()
            self._connections.add(connection)
            self._waiting[connection] = ends[1][0]
            if len(self._waiting) > MAX_WAITING:  # A crowd pushes out only itself.
                [(crowd, _)] = Counter(self._waiting.values()).most_common(1)
                oldest = next(each for each, ip in self._waiting.items() if ip == crowd)
                del self._waiting[oldest]
                oldest.cut()

    def _serve(self, connection: Connection, ends: tuple[End, End]) -> None:
        try:
            with suppress(OSError):  # The sender reports a broken connection.
                if objection := self._objection(connection, ends):
                    self._terms.admission.refused("in", ends[1][0], objection)
                    return
                with self._changed:
                    self._waiting.pop(connection, None)
                while self._receive(connection):
                    connection.send([memoryview(LANDED)])
        except Exception:
            logger.exception("internal error")
        finally:
            connection.close()
            with self._changed:
                self._connections.remove(connection)
                self._waiting.pop(connection, None)
                self._changed.notify_all()

    def _objection(self, connection: Connection, ends: tuple[End, End]) -> str:
        party, admission = caller(*ends), self._terms.admission
        crowded = f"{MAX_WAITING} connections are waiting to be admitted"
        why = awaited(lambda at: crowded if connection.is_cut else admission.objection(party, at))
        if why:
            return why
        try:
            connection.shake_hands(self._terms, is_dialler=False)
        except OSError as error:
            return f"its handshake on the data port failed: {error}"
        return ""

    def _receive(self, connection: Connection) -> bool:
        """Take one write. False if nobody wants it."""
        name, start, count, block_len = HEADER.unpack(connection.read(HEADER.size))
        end = start + count
        with self._changed:
            round = self._rounds.get(name)
            if round is None or block_len != round.expect.block_len:
                return False
            if end > len(round.begun) or 1 in round.begun[start:end]:
                return False
            round.begun[start:end] = b"\1" * count
            self._filling[connection] = name
        try:
            self._fill(connection, round.expect, start, end)
        finally:
            with self._changed:
                del self._filling[connection]
                self._changed.notify_all()
        return True

    def _fill(self, connection: Connection, expect: Expect, start: int, end: int) -> None:
        def take(at: int, piece: list[memoryview]) -> None:
            connection.fill(piece)
            expect.landed(start + at, len(piece))

        buffers = blocks(self._pool, expect.slots[start:end], expect.block_len)
        connection.fill(buffers[connection.in_pieces(buffers, take) :])
