"""Applies the rule of admission to the connections that libzmq accepts.

libzmq accepts on its own thread. It reports each connection's descriptor, which tells who is at the
other end, and then holds the handshake until its ZAP request is answered. A request names only an
IP, which a member and a stranger may share. So the gate shuts a stranger's connection down, and
answers a request once every earlier connection from that IP has been admitted or has gone.
"""

import math
import os
import struct
import time
from collections import defaultdict, deque
from contextlib import suppress
from dataclasses import dataclass

import zmq

from transports.address import IP, parse_ip
from transports.admission import ASK_AGAIN_S, Admission, Party, caller
from transports.sockets import End, ends_of, shut_down, traffic_of
from transports.zmq.curve import MOST_RECEIVED_IN_HANDSHAKE, MOST_SENT_TO_STRANGER, Curve
from transports.zmq.frames import Socket, has_message, try_receive, try_send

MAX_WAITING = 256  # Connections not yet admitted: twice the default `max_peers`.
_BATCH = 64  # Of events in one turn, which takes a few milliseconds.
_EVENT = struct.Struct("=HI")
_WATCHED = zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_NO_SECRET = "it did not show a secret that this node accepts"


@dataclass(slots=True)
class _Accepted:
    ends: tuple[End, End] | None  # None if it has broken already.
    accepted_at: float
    party: Party | None = None
    may_shake_hands: bool = False


@dataclass(slots=True)
class _Request:
    envelope: list[bytes]
    ip: IP | None
    key: bytes
    after: float = math.inf  # By then, every connection that it may be about had been reported.


class Gate:
    def __init__(
        self,
        context: "zmq.Context[Socket]",
        inbox: Socket,
        listener_fd: int,
        port: int,
        admission: Admission,
        curve: Curve | None,
    ) -> None:
        """Make it before `inbox` is bound."""
        self._inbox, self._admission, self._curve = inbox, admission, curve
        self._listener_fd, self._port = listener_fd, port
        self._waiting: dict[int, _Accepted] = {}  # By descriptor, oldest first.
        self._leaving: dict[int, _Accepted] = {}  # Until libzmq has closed them.
        self._requests: list[_Request] = []
        self._review_at = math.inf
        self._handshake_failed = False  # Of the connection whose end is reported next.
        self._zap, self._events = context.socket(zmq.ROUTER), context.socket(zmq.PAIR)
        self.sockets = self._zap, self._events
        self._zap.set(zmq.SNDHWM, 0)
        self._zap.bind("inproc://zeromq.zap.01")
        inbox.set(zmq.ZAP_DOMAIN, b"kvpeer")
        inbox.monitor("inproc://gate", _WATCHED)
        # libzmq stops while its queue of 1,000 events is full, which bounds what it accepts ahead.
        self._events.set(zmq.RCVHWM, 1)
        self._events.connect("inproc://gate")
        self._spare_fd = os.dup(listener_fd)

    def has_work(self) -> bool:
        return has_message(self._events) or has_message(self._zap)

    def next_deadline(self) -> float:
        return self._review_at

    def advance(self) -> None:
        if not (self.has_work() or time.monotonic() >= self._review_at):
            return
        while parts := try_receive(self._zap):
            route, _, version, id, _, ip, _, _, *key = parts
            request = _Request([route, b"", version, id], parse_ip(ip.decode()), b"".join(key))
            self._requests.append(request)
        if self._read_events():
            for request in self._requests:
                request.after = min(request.after, time.monotonic())
        if time.monotonic() >= self._review_at:
            for fd, connection in list(self._waiting.items()):
                self._review(fd, connection)
            self._review_at = math.inf
        if len(self._waiting) > MAX_WAITING:
            self._make_room()
        if self._waiting:
            self._review_at = min(self._review_at, time.monotonic() + ASK_AGAIN_S)
        self._answer_requests()

    def close(self) -> None:
        # libzmq's thread may be waiting for room for an event, with the lock that stopping needs.
        self._events.set(zmq.RCVHWM, 0)
        while try_receive(self._events):
            pass
        self._inbox.monitor(None, 0)
        self._events.close()
        self._zap.close()
        os.close(self._spare_fd)

    def _read_events(self) -> bool:
        """False if some are left."""
        for _ in range(_BATCH):
            if not (parts := try_receive(self._events)):
                return True
            event, fd = _EVENT.unpack(parts[0])
            if event == zmq.EVENT_ACCEPTED:
                self._accepted(fd)
            elif event == zmq.EVENT_DISCONNECTED:
                self._disconnected(fd)
            else:
                self._handshake_failed = True
        return False

    def _accepted(self, fd: int) -> None:
        ends = ends_of(fd)
        if ends is None or ends[0][1] != self._port:  # Then its end is about to be reported.
            self._leaving[fd] = _Accepted(None, time.monotonic())
            return
        self._waiting[fd] = connection = _Accepted(ends, time.monotonic())
        self._review(fd, connection)

    def _make_room(self) -> None:
        """Whoever has the most waiting loses their oldest, so a crowd pushes out only itself."""
        by_party: defaultdict[Party | None, deque[int]] = defaultdict(deque)
        for fd, connection in self._waiting.items():
            by_party[connection.party].append(fd)
        while len(self._waiting) > MAX_WAITING:
            oldest = max(by_party.values(), key=len).popleft()
            self._refuse(oldest, f"{MAX_WAITING} connections are waiting to be admitted")

    def _disconnected(self, fd: int) -> None:
        self._leaving.pop(fd, None)
        connection = self._waiting.pop(fd, None)
        failed, self._handshake_failed = self._handshake_failed, False
        # While the secret changes, members try one after another.
        if failed and connection and connection.ends and len(self._admission.secrets) == 1:
            self._admission.refused("in", connection.ends[1][0], _NO_SECRET)

    def _review(self, fd: int, connection: _Accepted) -> None:
        if not connection.may_shake_hands:
            assert connection.ends
            with suppress(OSError):  # It waits for a descriptor.
                connection.party = party = connection.party or caller(*connection.ends)
                if objection := self._admission.objection(party, connection.accepted_at):
                    self._refuse(fd, objection)
                connection.may_shake_hands = objection == ""
        if not connection.may_shake_hands:
            return
        traffic = traffic_of(fd) if self._curve else None
        if traffic is None or traffic[0] > MOST_SENT_TO_STRANGER:
            del self._waiting[fd]
        elif traffic[1] > MOST_RECEIVED_IN_HANDSHAKE:  # libzmq would keep up to a whole frame.
            self._refuse(fd, _NO_SECRET)

    def _refuse(self, fd: int, why: str) -> None:
        self._leaving[fd] = connection = self._waiting.pop(fd)
        assert connection.ends
        shut_down(fd, connection.ends, self._spare_fd, self._listener_fd)
        self._admission.refused("in", connection.ends[1][0], why)

    def _answer_requests(self) -> None:
        if not self._requests:
            return
        doubted_since: dict[IP | None, float] = {}
        for connection in (*self._waiting.values(), *self._leaving.values()):
            if not connection.may_shake_hands:
                ip = connection.ends[1][0] if connection.ends else None
                doubted_since[ip] = min(connection.accepted_at, doubted_since.get(ip, math.inf))
        requests, self._requests = self._requests, []
        for request in requests:
            if request.after >= min(doubted_since.get(ip, math.inf) for ip in (request.ip, None)):
                self._requests.append(request)
                continue
            is_admitted = self._curve is None or self._curve.accepts(request.key)
            if not is_admitted:
                self._admission.refused("in", request.ip, _NO_SECRET)
            for part in (*request.envelope, b"200" if is_admitted else b"400", b"", b""):
                try_send(self._zap, part, more=True)
            try_send(self._zap, b"")
