"""One connection, which its own thread blocks on and any other may cut.

A blocking call moves many blocks for one release of the GIL, which a busy engine takes 5 ms to
give back.
"""

import contextlib
import socket
import ssl
import struct
import threading
import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Self, TypeVar

from xxhash import xxh3_128_digest

from transports import forks
from transports.admission import Admission
from transports.descriptors import name_of
from transports.tcp.pipe import Pipe

# A write is its ticket's digest, its start, its count and its block size, and then its blocks.
HEADER = struct.Struct("<16sQQQ")
LANDED = b"\1"  # The answer to a write. A receiver that does not want one hangs up.
PLAIN, ENCRYPTED = b"kvpeer 1 plain  ", b"kvpeer 1 encrypt"
MAX_BUFFERS = 1024  # In one system call.
PIECE_BYTES = 1 << 20  # What fits in a pipe, and stays in a core's cache until it is summed.
_SLOW_BYTES_PER_S = 250e6  # A wait for the GIL in each piece makes a stream slower than this.
_SLACK_S = 0.006
_SLOW_FOR_S = 0.5

T = TypeVar("T")


def digest(ticket: str) -> bytes:
    return xxh3_128_digest(ticket.encode())


@dataclass(frozen=True, slots=True)
class Terms:
    """What a node asks of every connection."""

    admission: Admission
    tls: tuple[ssl.SSLContext, ssl.SSLContext] | None  # To listen with, and to dial with.
    encrypt: bool
    timeout_s: float

    @classmethod
    def of(cls, admission: Admission, encrypt: bool, timeout_s: float) -> Self:
        if not admission.secrets:
            return cls(admission, None, encrypt, timeout_s)
        from transports.tcp.tls import contexts  # Its library is slow to import.

        return cls(admission, contexts(admission.secrets), encrypt, timeout_s)


class Connection:
    def __init__(self, raw: socket.socket) -> None:
        self.raw = raw
        self.is_cut = False
        self._tls: ssl.SSLSocket | None = None
        self._pipe: Pipe | None = None
        self._slow_until = 0.0
        self._lock = threading.Lock()  # So that a cut cannot reach a reused descriptor.
        with forks.held_off():
            forks.keep_from_children(self, {raw.fileno(): name_of(raw.fileno())})
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Judging a peer is the core's job. This only clears away connections of vanished hosts.
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10)

    def shake_hands(self, terms: Terms, is_dialler: bool) -> None:
        """Prove the secret, if there is one, and stay encrypted if either side wants that."""
        self.raw.settimeout(terms.timeout_s)
        self.raw.send(b"")  # It waits for a dial to end, which `ssl` does not.
        if terms.tls:
            self._tls = terms.tls[is_dialler].wrap_socket(self.raw.dup(), not is_dialler)
        ours = ENCRYPTED if self._tls and terms.encrypt else PLAIN
        (self._tls or self.raw).sendall(ours)
        theirs = b""
        while len(theirs) < len(ours):
            theirs += _some((self._tls or self.raw).recv(len(ours) - len(theirs)))
        if theirs not in (PLAIN, ENCRYPTED):
            raise ConnectionError("it does not speak this release's protocol")
        if self._tls and ours == theirs == PLAIN:
            self._tls.unwrap().close()
            self._tls = None
        for each in filter(None, (self.raw, self._tls)):
            each.settimeout(None)

    def send(self, buffers: list[memoryview]) -> None:
        if self._tls:
            for buffer in buffers:
                self._tls.sendall(buffer)
        else:
            _each(buffers, lambda some: self.raw.sendmsg(some, (), socket.MSG_NOSIGNAL))

    def send_write(self, header: bytes, buffers: list[memoryview]) -> None:
        """The kernel may go on reading the buffers until the other side has their bytes."""
        if not self._tls and sum(map(len, buffers)) >= PIECE_BYTES and (pipe := self._open_pipe()):
            self.send([memoryview(header)])
            splice = partial(pipe.pass_on, socket=self.raw.fileno())
            done = self.in_pieces(buffers, lambda at, piece: _each(piece, splice))
            self.send(buffers[done:])
        else:
            self.send([memoryview(header), *buffers])

    def in_pieces(
        self, buffers: list[memoryview], move: Callable[[int, list[memoryview]], None]
    ) -> int:
        """Move equal buffers a few at a time, while that is quick. Returns how many it moved.

        Pieces save copying, but each releases the GIL. If the GIL or the link is what the thread
        waits for, one call for all the rest is better.
        """
        done, due_at = 0, time.monotonic() + _SLACK_S
        while done < len(buffers) and time.monotonic() > self._slow_until:
            size = len(buffers[0])
            piece = buffers[done : done + min(max(1, PIECE_BYTES // size), MAX_BUFFERS)]
            move(done, piece)
            done, due_at = done + len(piece), due_at + len(piece) * size / _SLOW_BYTES_PER_S
            if (now := time.monotonic()) > due_at:
                self._slow_until = now + _SLOW_FOR_S
        return done

    def fill(self, buffers: list[memoryview]) -> None:
        if self._tls:
            for buffer in buffers:
                while buffer:
                    buffer = buffer[_some(self._tls.recv_into(buffer)) :]
        else:
            _each(buffers, lambda some: self.raw.recvmsg_into(some, 0, socket.MSG_WAITALL)[0])

    def read(self, size: int) -> bytearray:
        self.fill([memoryview(data := bytearray(size))])
        return data

    def cut(self) -> None:
        """End the call that its thread is in, and all later ones."""
        with self._lock, contextlib.suppress(OSError):
            self.is_cut = True
            self.raw.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._lock, forks.held_off():
            with contextlib.suppress(OSError):  # A reset drops what a frozen peer has yet to take.
                self.raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            for each in (self.raw, self._tls, self._pipe):
                if each:
                    each.close()
            forks.forget(self)

    def _open_pipe(self) -> Pipe | None:
        with contextlib.suppress(OSError):  # Descriptors are short, or a sandbox forbids it.
            self._pipe = self._pipe or Pipe(PIECE_BYTES)
        return self._pipe


def blocks(pool: memoryview, slots: Sequence[int], block_len: int) -> list[memoryview]:
    return [pool[slot * block_len : (slot + 1) * block_len] for slot in slots]


def _some(received: T) -> T:
    if not received:
        raise ConnectionError("the connection was closed")
    return received


def _each(buffers: list[memoryview], move: Callable[[list[memoryview]], int]) -> None:
    """Call `move`, which returns a count of bytes, until it has moved them all."""
    for at in range(0, len(buffers), MAX_BUFFERS):
        rest = buffers[at : at + MAX_BUFFERS]
        while rest:
            size, starts = _some(move(rest)), list(accumulate(map(len, rest), initial=0))
            whole = bisect_right(starts, size) - 1
            if rest := rest[whole:]:
                rest[0] = rest[0][size - starts[whole] :]
