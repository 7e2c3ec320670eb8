"""The sockets that send: one DEALER for each connection, and one reader of all their monitors."""

import errno
import struct
from collections.abc import Iterator
from dataclasses import dataclass

import zmq

from transports.address import IP
from transports.control import Loss
from transports.zmq.curve import Curve
from transports.zmq.frames import Socket, try_receive
from transports.zmq.names import tcp_endpoint

MAX_QUEUED_FRAMES = 16384
REFUSED = "connection refused, or the host is unreachable"
_HEARTBEATS_PER_TIMEOUT = 5
_EVENT = struct.Struct("=HI")
_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
_WATCHED = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED | _HANDSHAKE_FAILED
)


@dataclass(frozen=True, slots=True)
class Report:
    """A connection was made, or, if there is a `loss`, has failed."""

    ticket: bytes
    loss: Loss | None
    detail: str = ""


@dataclass(frozen=True, slots=True)
class Attempt:
    """One way to be admitted."""

    source: IP | None  # The IP to call from. None leaves it to the kernel.
    their_secret: int  # Which of this node's secrets the listener is taken to use.


class Dealers:
    def __init__(
        self, context: "zmq.Context[Socket]", identity: str, curve: Curve | None, timeout_s: float
    ) -> None:
        self._context = context
        self._identity = identity.encode()
        self._curve = curve
        self._heartbeat_ms = max(1, round(1000 * timeout_s / _HEARTBEATS_PER_TIMEOUT))
        # A ROUTER labels each event with its dealer's ticket, and one descriptor serves them all.
        self.monitor = context.socket(zmq.ROUTER)

    def open(self, ticket: bytes, ip: IP, port: int, attempt: Attempt, connect_s: float) -> Socket:
        """Start connecting. A ticket is never used twice: a monitor's address is freed late.

        With `connect_s`, a host that has not answered by then is reported as having refused.
        """
        dealer = self._context.socket(zmq.DEALER)
        try:
            self._configure(dealer, ip)
            if self._curve is not None:
                self._curve.protect_dialler(dealer, attempt.their_secret)
            dealer.set(zmq.CONNECT_TIMEOUT, round(1000 * connect_s))
            monitor_address = f"inproc://monitor-{ticket.decode()}"
            dealer.monitor(monitor_address, _WATCHED)
            self.monitor.set(zmq.CONNECT_ROUTING_ID, ticket)
            self.monitor.connect(monitor_address)
            dealer.connect(tcp_endpoint(ip, port, attempt.source))
        except zmq.ZMQError:
            self.close(dealer)
            raise
        return dealer

    def close(self, dealer: Socket, linger_ms: int = 0) -> None:
        # An event with no reader would block libzmq's I/O thread for good, so stop them first.
        dealer.monitor(None, 0)
        dealer.close(linger_ms)

    def reports(self) -> Iterator[Report]:
        while parts := try_receive(self.monitor):
            yield self._interpret(parts[0], *_EVENT.unpack(parts[1]))

    def _configure(self, dealer: Socket, ip: IP) -> None:
        dealer.set(zmq.ROUTING_ID, self._identity)
        dealer.set(zmq.IPV6, ip.version == 6)
        dealer.set(zmq.SNDHWM, MAX_QUEUED_FRAMES)
        # A reconnect would hide lost frames from the caller, and maybe a new process too.
        dealer.set(zmq.RECONNECT_IVL, -1)
        dealer.set(zmq.HANDSHAKE_IVL, 0)  # The outbox has one deadline for the whole dial.
        dealer.set(zmq.HEARTBEAT_IVL, self._heartbeat_ms)
        dealer.set(zmq.HEARTBEAT_TIMEOUT, self._heartbeat_ms * _HEARTBEATS_PER_TIMEOUT)
        # Nothing but the handshake and heartbeats should come this way.
        dealer.set(zmq.RCVHWM, 1)
        dealer.set(zmq.MAXMSGSIZE, 4096)

    def _interpret(self, ticket: bytes, event: int, value: int) -> Report:
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            return Report(ticket, None)
        if event == zmq.EVENT_CLOSED:
            return Report(ticket, Loss.REFUSED, REFUSED)
        if event == zmq.EVENT_DISCONNECTED:
            return Report(ticket, Loss.DROPPED, "the connection closed, or its heartbeats stopped")
        if event == zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL and value == errno.ECONNRESET:
            return Report(ticket, Loss.DROPPED, "the connection was reset during the handshake")
        # A listener tells a stranger nothing, so the cause has to be inferred.
        if self._curve is None and event == zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL:
            cause = "it requires a secret and this node has none, or it is not a kvpeer node"
        elif self._curve is None:
            cause = (
                "it requires a secret and this node has none, or it does not admit this user, "
                "or this host is not in its `peers` or `allow`"
            )
        else:
            cause = "its secret differs from this node's, or it has none, or its `allow` forbids us"
        return Report(ticket, Loss.DENIED, f"the peer rejected the handshake: {cause}")
