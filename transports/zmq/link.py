"""`ZmqLink`: an inbox behind a gate, an outbox, and one place to sleep on them all."""

import contextlib
import math
import select
import time
import weakref

import zmq

from transports import forks
from transports.address import Address, Resolve, find_ips, resolve_with_system
from transports.admission import WAYS_IN, Admission
from transports.control import Lost, Received
from transports.descriptors import name_of, shortage
from transports.interfaces import source_ips
from transports.log import RateLimitedLog
from transports.zmq.curve import Curve
from transports.zmq.dealers import Dealers
from transports.zmq.frames import Socket, has_message
from transports.zmq.gate import Gate
from transports.zmq.inbox import Inbox, listening
from transports.zmq.names import Resolver
from transports.zmq.outbox import Outbox
from transports.zmq.waker import Waker

_MAX_SOCKETS = 16384  # A peer takes two: its DEALER, and the one inside that DEALER's monitor.
_MAX_BATCHES_BEFORE_LOSSES = 64
_MAX_SLEEP_S = 3600.0
_MAX_PEER_TIMEOUT_S = 86400.0


class ZmqLink:
    """A `ControlLink` that listens on `listen`, and calls itself `advertise` if that differs.

    It hears and dials only those that `admission` admits, whose secrets also encrypt it. A peer is
    lost after `peer_timeout_s` of silence. `resolve` gives a host name's IPs.

    Handshakes, dials and timeouts advance inside `wait` and `receive`. Call `receive` after every
    `wait`, which also ends when a name has been resolved.
    """

    def __init__(
        self,
        listen: str,
        *,
        advertise: str | None = None,
        admission: Admission | None = None,
        peer_timeout_s: float = 10.0,
        resolve: Resolve = resolve_with_system,
    ) -> None:
        if not 0 < peer_timeout_s <= _MAX_PEER_TIMEOUT_S:
            raise ValueError(f"peer_timeout_s must be above 0 and within a day: {peer_timeout_s}")
        local = Address.parse(listen)
        public = _public_address(local, advertise)
        self._admission = admission = admission or Admission()
        curve = Curve(admission.secrets) if admission.secrets else None
        ip = find_ips(local, resolve)[0]
        if not admission.may_listen(ip):
            raise ValueError(f"nothing says which other hosts to admit at {local}: {WAYS_IN}")
        sources = source_ips(ip, public, resolve)

        self._process = forks.OwningProcess()
        self._batches_before_losses = 0
        # Left to itself, the garbage collector would close the parts in an order that can hang.
        with forks.held_off(), contextlib.ExitStack() as parts:
            listener = parts.enter_context(listening(local, ip))
            port = listener.getsockname()[1]
            self._address = str(Address(public.host, public.port or port))
            context: zmq.Context[Socket] = zmq.Context()
            parts.callback(context.term)
            context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
            context.setsockopt(zmq.LINGER, 0)
            inbox = parts.enter_context(context.socket(zmq.DEALER))
            self._gate = Gate(context, inbox, listener.fileno(), port, admission, curve)
            parts.callback(self._gate.close)
            self._inbox = Inbox(inbox, listener, curve)
            dealers = Dealers(context, self._address, curve, peer_timeout_s)
            self._monitor = parts.enter_context(dealers.monitor)
            self._waker = Waker()
            parts.callback(self._waker.close)
            resolver = Resolver(resolve, self._waker.wake)
            self._outbox = Outbox(dealers, resolver, admission, sources, peer_timeout_s)
            parts.callback(self._outbox.close)

            self._inbox_fd = inbox.fileno()
            self._epoll = parts.enter_context(select.epoll())
            for socket in (inbox, self._monitor, *self._gate.sockets):
                self._epoll.register(socket.fileno(), select.EPOLLIN)
            # Each wake is a new edge, so the waker is never read, which would release the GIL.
            self._epoll.register(self._waker.fd, select.EPOLLIN | select.EPOLLET)
            # libzmq says nothing when it cannot accept, but then the listener stays readable.
            self._listener_fd, self._log = listener.fileno(), RateLimitedLog()
            self._epoll.register(self._listener_fd, select.EPOLLIN | select.EPOLLET)

            # libzmq watches the listener and every connection in one epoll set.
            forks.keep_from_children(self, {listener.fileno(): name_of(listener.fileno())})
            self._cleanup = parts.pop_all()
        # Not at exit, when a daemon thread may still be using them.
        weakref.finalize(self, self._cleanup.close).atexit = False

    @property
    def address(self) -> str:
        return self._address

    @property
    def admission(self) -> Admission:
        return self._admission

    def send(self, peer: str, frame: bytes) -> None:
        self._process.require_current()
        if not self._epoll.closed:
            self._outbox.send(peer, frame)

    def hang_up(self, peer: str) -> None:
        self._process.require_current()
        self._outbox.hang_up(peer)

    def receive(self) -> list[Received | Lost]:
        self._process.require_current()
        if self._epoll.closed:
            return []
        self._gate.advance()
        self._outbox.advance()
        heard = self._inbox.take()
        self._outbox.note_origins(heard)
        return [*heard, *self._take_losses()]

    def wait(self, timeout_s: float | None) -> None:
        self._process.require_current()
        until = math.inf if timeout_s is None else time.monotonic() + timeout_s
        while not self._epoll.closed and not self._has_news():
            wake_at = min(until, self._outbox.next_deadline(), self._gate.next_deadline())
            sleep_s = 0.0 if self._gate.has_work() else wake_at - time.monotonic()
            ready = dict(self._epoll.poll(max(0.0, min(sleep_s, _MAX_SLEEP_S)), 8))
            if self._listener_fd in ready and (cause := shortage(1)):
                self._log.warn(time.monotonic(), "cannot accept a peer", cause)
            if self._waker.fd in ready or time.monotonic() >= until:
                return
            if self._inbox_fd in ready and has_message(self._inbox.socket):
                return

    def wake(self) -> None:
        if self._process.is_current:
            self._waker.wake()

    def close(self) -> None:
        if self._process.is_current:
            with forks.held_off():
                self._cleanup.close()
                forks.forget(self)

    def _has_news(self) -> bool:
        self._gate.advance()
        while True:
            self._outbox.advance()
            if self._outbox.losses or has_message(self._inbox.socket):
                return True
            if not has_message(self._monitor):
                return False

    def _take_losses(self) -> list[Lost]:
        """A peer's last words go ahead of its loss, but a flood cannot hold losses for ever."""
        if self._outbox.losses and has_message(self._inbox.socket):
            self._batches_before_losses += 1
            if self._batches_before_losses < _MAX_BATCHES_BEFORE_LOSSES:
                return []
        self._batches_before_losses = 0
        losses = list(self._outbox.losses.values())
        self._outbox.losses.clear()
        return losses


def _public_address(local: Address, advertise: str | None) -> Address:
    """What peers should dial. Port 0 stands for the port that gets bound."""
    if advertise is None:
        if local.is_wildcard:
            raise ValueError(
                f"peers cannot dial the wildcard address {local}: "
                "set `advertise` to the host name or IP that reaches this node"
            )
        return local
    public = Address.parse(advertise, default_port=0)
    if public.is_wildcard:
        raise ValueError(f"`advertise` must be an address that peers can dial, not {advertise}")
    return public
