"""The sending half: a *way* to each peer, from the first send until it is lost or hung up.

    resolving → awaiting admission → connecting → open
        any of them → lost       sockets freed; frames are dropped until the caller has been told
        any of them → hung up    kept for a moment, to send what is queued

A listener that is a ROUTER, as in stock vLLM, stops reading one connection when a second has the
same identity. So a send takes a hung-up way back into use, and names that resolve to one IP and
port share a *connection*.
"""

import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import zmq

from transports.address import IP, Address, parse_ip
from transports.admission import ASK_AGAIN_S, NOBODY_THERE, Admission, listener
from transports.control import MAX_FRAME_BYTES, Loss, Lost, Received
from transports.descriptors import KEPT_FREE, TO_DIAL, TO_TURN_AWAY, shortage
from transports.interfaces import is_here
from transports.log import RateLimitedLog
from transports.zmq.dealers import MAX_QUEUED_FRAMES, REFUSED, Attempt, Dealers
from transports.zmq.frames import Socket, try_send
from transports.zmq.names import Resolver

LINGER_S = 0.5
# TCP takes a second to repeat a lost SYN, which is longer than a stall timeout. So a first dial
# that has had no answer for this long is replaced by a second.
FIRST_DIAL_S = 0.25
_RETRY_S = 0.05  # For a dial that awaits the descriptors of connections that are closing.
_MAX_ORIGINS = 4096


@dataclass(slots=True, eq=False)
class _Connection:
    place: tuple[IP, int]
    ticket: bytes
    dealer: Socket
    attempts: list[Attempt]  # This one, and those to make if it is denied.
    peers: set[str] = field(default_factory=set)
    is_open: bool = False
    redial_at: float = math.inf
    queued: list[bytes] = field(default_factory=list)  # Copies, while it may be dialled again.


@dataclass(slots=True)
class _Way:
    peer: str
    address: Address
    ticket: bytes  # Tells this way's news from that of an earlier way to the same peer.
    begun_at: float
    connection: _Connection | None = None
    backlog: list[bytes] = field(default_factory=list)  # Frames that wait for a connection.
    ips: Sequence[IP] = ()  # Kept while it waits for descriptors, or to be admitted.


class Outbox:
    def __init__(
        self,
        dealers: Dealers,
        resolver: Resolver,
        admission: Admission,
        sources: Sequence[IP | None],
        dial_timeout_s: float,
    ) -> None:
        self._dealers = dealers
        self._resolver = resolver
        self._admission = admission
        self._sources = sources
        self._origins: dict[str, str] = {}  # The IP that each peer last called from.
        self._dial_timeout_s = dial_timeout_s
        self._tickets = itertools.count()
        self._ways: dict[str, _Way] = {}
        self._by_ticket: dict[bytes, _Way] = {}
        self._connections: dict[bytes, _Connection] = {}  # By ticket.
        self._by_place: dict[tuple[IP, int], _Connection] = {}
        # Each kind of deadline has one duration, so insertion order is also expiry order.
        self._connect_by: dict[str, float] = {}
        self._free_at: dict[str, float] = {}
        self._retry_at: dict[str, float] = {}
        self._ask_at: dict[str, float] = {}
        self._deadlines = self._connect_by, self._free_at, self._retry_at, self._ask_at
        self._closing_until = -math.inf  # By then, both ends of every hung-up way have closed.
        self._log = RateLimitedLog()
        self.losses: dict[str, Lost] = {}  # Not yet told to the caller.

    def send(self, peer: str, frame: bytes) -> None:
        self._free_at.pop(peer, None)
        if peer not in self._ways and peer not in self.losses:
            self._dial(peer)
        way = self._ways.get(peer)
        if way is None:
            return
        if len(frame) > MAX_FRAME_BYTES:
            self._lose(way, Loss.DROPPED, f"a frame of {len(frame)} bytes is over the limit")
        else:
            self._queue(way, frame)

    def hang_up(self, peer: str) -> None:
        self.losses.pop(peer, None)
        if peer in self._ways:
            self._free_at.setdefault(peer, time.monotonic() + LINGER_S)
            if self._ways[peer].connection:
                self._closing_until = time.monotonic() + 2 * LINGER_S

    def note_origins(self, heard: Sequence[Received]) -> None:
        for message in heard:
            self._origins.pop(message.sender, None)
            self._origins[message.sender] = message.origin
        while len(self._origins) > _MAX_ORIGINS:
            del self._origins[next(iter(self._origins))]

    def advance(self) -> None:
        """Act on resolved names, on news of connections, and then on deadlines."""
        while self._resolver.answers:
            answer = self._resolver.answers.popleft()
            way = self._by_ticket.get(answer.ticket)
            if way is not None and answer.ips:
                self._connect(way, answer.ips)
            elif way is not None:
                self._lose(way, Loss.REFUSED, answer.failure)
        self._read_reports()
        if not any(self._deadlines):
            return
        for peer in _expired(self._free_at):
            self._free(self._ways[peer])
        for due in (self._retry_at, self._ask_at):
            for peer in _expired(due):
                del due[peer]
                self._connect(self._ways[peer], self._ways[peer].ips)
        for peer in _expired(self._connect_by):
            way = self._ways[peer]
            problem = "its name did not resolve" if way.connection is None else "it did not answer"
            self._lose(way, Loss.REFUSED, f"{problem} within {self._dial_timeout_s:g} s")

    def next_deadline(self) -> float:
        return min(next(iter(due.values()), math.inf) for due in self._deadlines)

    def close(self) -> None:
        for way in list(self._ways.values()):
            self._free(way, linger_ms=round(1000 * LINGER_S))
        self.losses.clear()

    def _queue(self, way: _Way, frame: bytes) -> None:
        connection = way.connection
        if connection and connection.is_open:
            is_queued = try_send(connection.dealer, frame)
        else:
            waiting = connection.queued if connection else way.backlog
            if is_queued := len(waiting) < MAX_QUEUED_FRAMES:
                waiting.append(frame)
                if connection:
                    try_send(connection.dealer, frame)  # A failure is about to be reported.
        if not is_queued:
            self._read_reports()  # A connection that has just failed looks like a full queue.
            if way.peer in self._ways:
                self._lose(way, Loss.DROPPED, "the peer is not reading, and its queue is full")

    def _dial(self, peer: str) -> None:
        try:
            address = Address.parse(peer)
        except ValueError as error:
            self.losses[peer] = Lost(peer, Loss.REFUSED, str(error))
            return
        way = _Way(peer, address, b"%d" % next(self._tickets), time.monotonic())
        self._ways[peer] = self._by_ticket[way.ticket] = way
        self._connect_by[peer] = time.monotonic() + self._dial_timeout_s
        if address.port == 0:
            self._lose(way, Loss.REFUSED, "port 0 cannot be dialled")
        elif address.ip is None:
            self._resolver.ask(way.ticket, address)
        else:
            self._connect(way, [address.ip])

    def _connect(self, way: _Way, ips: Sequence[IP]) -> None:
        """Dial the very IP that was checked, so that a name cannot change its meaning between."""
        way.ips = ips
        try:
            if (place := self._admitted_place(way)) is None:
                return
            way.connection = connection = self._by_place.get(place) or self._open(place, way)
        except (OSError, zmq.ZMQError) as error:
            if time.monotonic() < self._closing_until:
                self._retry_at[way.peer] = time.monotonic() + _RETRY_S
            else:
                # A peer that is not dialled back hears nothing, so only this log can say why.
                cause = f"cannot open a socket: {shortage(TO_DIAL) or error}"
                self._log.warn(time.monotonic(), "did not dial", f"{way.peer}: {cause}")
                self._lose(way, Loss.REFUSED, cause)
            return
        connection.peers.add(way.peer)
        if connection.is_open:
            del self._connect_by[way.peer]
        for frame in way.backlog:
            if way.peer in self._ways:
                self._queue(way, frame)
        way.backlog.clear()

    def _admitted_place(self, way: _Way) -> tuple[IP, int] | None:
        """None if the way has been lost, or waits for a verdict.

        A member may call itself by an address that this node does not know it by. It is then
        answered at the one that it called from.
        """
        origin, objections = parse_ip(self._origins.get(way.peer, "")), []
        for ip in [*way.ips, *([origin] if origin else [])]:
            party = listener(place := (ip, way.address.port))
            objection = self._admission.objection_to_dialling(party, way.begun_at)
            if objection is None:
                self._ask_at[way.peer] = time.monotonic() + ASK_AGAIN_S
                return None
            if not objection:
                return place
            objections.append(objection)
        if (objection := objections[0]) == NOBODY_THERE:
            self._lose(way, Loss.REFUSED, REFUSED)
        else:
            self._admission.refused("out", way.peer, objection)
            self._lose(way, Loss.DENIED, objection)
        return None

    def _open(self, place: tuple[IP, int], way: _Way) -> _Connection:
        if self._free_at and shortage(KEPT_FREE):  # Lingering is a luxury then.
            for old in [self._ways[peer] for peer in self._free_at if self._ways[peer].connection]:
                self._free(old, linger_ms=round(1000 * LINGER_S))
        needed = TO_TURN_AWAY if way.peer in self._free_at else TO_DIAL
        if cause := shortage(needed):  # libzmq would find out on its own thread, and not say.
            raise OSError(cause)
        # libzmq's clock counts whole milliseconds, so its timeout may come a little early.
        redial_at = time.monotonic() + 0.9 * FIRST_DIAL_S
        attempts = self._attempts(place[0])
        dealer = self._dealers.open(way.ticket, *place, attempts[0], FIRST_DIAL_S)
        connection = _Connection(place, way.ticket, dealer, attempts, redial_at=redial_at)
        self._connections[way.ticket] = self._by_place[place] = connection
        return connection

    def _attempts(self, ip: IP) -> list[Attempt]:
        fitting = [s for s in self._sources if s is None or s.version == ip.version]
        sources = [None] if is_here(ip) or not fitting else fitting
        secrets = range(len(self._admission.secrets) or 1)
        return [Attempt(source, secret) for source in sources for secret in secrets]

    def _redial(self, connection: _Connection) -> bool:
        """The last dial never finished its handshake, so none of its frames can have been sent."""
        ticket = b"%d" % next(self._tickets)
        try:
            dealer = self._dealers.open(ticket, *connection.place, connection.attempts[0], 0)
        except zmq.ZMQError:
            return False
        self._dealers.close(connection.dealer)
        self._connections[ticket] = self._connections.pop(connection.ticket)
        connection.ticket, connection.dealer = ticket, dealer
        for frame in connection.queued:
            try_send(dealer, frame)  # If it has failed already, its report is on the way.
        return True

    def _read_reports(self) -> None:
        for report in self._dealers.reports():
            if connection := self._connections.get(report.ticket):
                timed_out = report.loss is Loss.REFUSED and time.monotonic() >= connection.redial_at
                connection.redial_at = math.inf
                if tries_another := report.loss is Loss.DENIED and len(connection.attempts) > 1:
                    del connection.attempts[0]
                if (timed_out or tries_another) and self._redial(connection):
                    continue
                connection.is_open, connection.queued = report.loss is None, []
                for peer in list(connection.peers):
                    if report.loss is None:
                        self._connect_by.pop(peer, None)
                    else:
                        self._lose(self._ways[peer], report.loss, report.detail)

    def _lose(self, way: _Way, loss: Loss, detail: str) -> None:
        if way.peer not in self._free_at:
            self.losses[way.peer] = Lost(way.peer, loss, detail)
        self._free(way)

    def _free(self, way: _Way, linger_ms: int = 0) -> None:
        del self._ways[way.peer], self._by_ticket[way.ticket]
        for deadlines in self._deadlines:
            deadlines.pop(way.peer, None)
        if connection := way.connection:
            connection.peers.remove(way.peer)
            if not connection.peers:
                del self._connections[connection.ticket], self._by_place[connection.place]
                self._dealers.close(connection.dealer, linger_ms)


def _expired(deadlines: dict[str, float]) -> list[str]:
    now = time.monotonic()
    return list(itertools.takewhile(lambda peer: deadlines[peer] <= now, deadlines))
