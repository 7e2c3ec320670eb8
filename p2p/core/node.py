"""One node: both roles over one table of sessions, as the driver and the pool's owner see it."""

import math
from collections.abc import Callable
from typing import Protocol

import msgspec

from p2p.core.claims import Claims
from p2p.core.client import Client
from p2p.core.effects import Context, Find, HangUp, Send, Unpin
from p2p.core.layout import Layout
from p2p.core.lobby import Lobby, Visit
from p2p.core.messages import (
    AbortFetch,
    Announce,
    BadRequest,
    Connect,
    Described,
    Ending,
    FetchBlocks,
    Keep,
    Lookup,
    LookupResp,
    Message,
    Push,
    Release,
    RoundMessage,
    WireError,
    Working,
    decode,
)
from p2p.core.pairing import Pairing
from p2p.core.prober import Prober
from p2p.core.reasons import Reason
from p2p.core.requests import Claim, Fetch, Probe
from p2p.core.server import Server
from p2p.core.session import Session, State
from p2p.core.sessions import Sessions
from p2p.core.silence import Silence
from p2p.core.status import Status
from transports import Completion, Lost

# On a reset, healthy peers get this long to end their writes before a fence does.
RESET_GRACE_S = 0.5


class Owner(Protocol):
    """Whoever owns the pool. It is called on the driver's thread, and must not wait."""

    def find(self, request: Find) -> None: ...

    def accept_push(self, claim: Claim, keys: list[bytes]) -> Fetch | None:
        """Slots for a pushed hand-off, or None to refuse it."""

    def status(self) -> Status: ...

    def sweep(self) -> None: ...


class Node:
    owner: Owner  # Set by the driver when it starts.

    def __init__(self, context: Context, layout: Callable[[], Layout]) -> None:
        self.context = context
        self.sessions = Sessions(context, layout, self)
        self._lobby = Lobby(context, self.sessions)
        silence = Silence(context, self.sessions)
        self._claims = Claims(context, self._lobby)
        self._prober = Prober(context, self._lobby, silence)
        self.client = Client(context, self.sessions, self._lobby, silence, self._claims)
        self.server = Server(context)
        self._pairing = Pairing(context, self.client.receive)
        self._resets: list[Callable[[], None]] = []
        self._fence_by = math.inf

    # As a client

    def probe(self, probe: Probe) -> None:
        self._prober.start(probe)

    def fetch(self, fetch: Fetch) -> None:
        self.client.start(fetch)
        if self._resets:
            self.client.cancel(fetch)

    def cancel(self, fetch: Fetch, reason: Reason = Reason.CANCELLED, detail: str = "") -> None:
        self.client.cancel(fetch, reason, detail)

    def keep(self, claim: Claim, for_s: float) -> None:
        self._claims.keep(claim, for_s)

    def release(self, claim: Claim) -> None:
        self._claims.release(claim)

    # As a producer

    def open_offer(self, id: str, will_end: bool = False) -> None:
        self.server.offers.open(id, will_end)

    def add_to_offer(self, id: str, keys: list[bytes], unpin: Unpin) -> None:
        """`keys` are in the pool, and stay there until `unpin` is called."""
        self.server.offers.add(id, unpin)
        self.server.offered(id, keys)

    def end_offer(self, id: str, aborted: bool = False) -> None:
        self.server.offers.end(id, Reason.ABORTED if aborted else Reason.MISS)
        self.server.offered(id, None)

    def push(self, peer: str, offer: str, keys: list[bytes]) -> None:
        def failed(reason: Reason, detail: str) -> None:
            self.context.warn("push not sent", f"{offer!r}: {reason}: {detail}")

        def send(session: Session) -> None:
            self.server.push(session, offer, keys)

        self._lobby.enter(Visit(peer, send, failed, patient=True))

    # As a whole

    def reset(self, on_done: Callable[[], None]) -> None:
        """End everything. `on_done` is called once no peer can read or write any slot."""
        self._resets.append(on_done)
        self._fence_by = min(self._fence_by, self.context.now + RESET_GRACE_S)
        self._prober.cancel_all()
        self.client.cancel_all()
        self.server.drain_all()
        self._finish_resets()

    def restate_layout(self) -> None:
        """The layout has changed, so every verdict on a peer is void, on both sides."""
        for session in self.sessions.all():
            if not session.is_stock and session.state is not State.RESTING:
                self.sessions.close(session)

    def _finish_resets(self) -> None:
        if self._resets and not len(self.client) and not self.server.rounds():
            self._fence_by = math.inf
            self.server.is_serving = True
            while self._resets:
                self.context.call(self._resets.pop())

    def tables(self) -> dict[str, int]:
        """The size of every table that is empty when the node is idle."""
        return {
            "waiting_for_sessions": len(self._lobby),
            "probes": len(self._prober),
            "fetches": len(self.client),
            "client_rounds": len(self.client.rounds),
            "server_rounds": len(self.server.rounds()),
            "offers": len(self.server.offers),
            "receives": len(self._pairing),
        }

    # What the driver brings

    def receive(self, sender: str, frame: bytes) -> None:
        try:
            message = decode(frame)
        except WireError as error:
            self.context.warn("bad message", f"{sender}: {error}")
            return
        if isinstance(message, Connect) and message.kvpeer and message.kvpeer.inquiry:
            self._answer_inquiry(sender)
        elif session := self.sessions.receive(sender, message):
            self._route(session, message)
        elif isinstance(message, Announce):
            self._pairing.announced_late(message)

    def lost(self, event: Lost) -> None:
        self.sessions.lost(event)

    def completed(self, completion: Completion) -> None:
        self.server.completed(completion)
        self._pairing.completed(completion)

    def sweep(self) -> None:
        self.sessions.sweep()
        self._lobby.sweep()
        self._claims.sweep()
        self._prober.sweep()
        self._pairing.sweep()
        self.client.sweep(self._fence_by)
        self.server.sweep(self._fence_by)
        self.owner.sweep()
        self._finish_resets()

    def _route(self, session: Session, message: Message) -> None:
        match message:
            case Lookup():
                self.server.look_up(session, message)
            case FetchBlocks():
                self.server.fetch(session, message)
            case AbortFetch():
                self.server.abort(session, message)
            case BadRequest():
                self.server.refuse_malformed(session, message)
            case Keep():
                self.server.offers.keep(message.offer, message.for_s)
            case Release():
                self.server.offers.release(message.offer, message.reader, message.readers)
            case Working():
                for id in message.ids:
                    self._prober.still_working(session, id)
                    self.client.still_working(session, id)
            case Push() if self.context.ordered:
                self._on_push(session, message)
            case Announce(kv_request_id=id, start=start, count=count) if self.context.ordered:
                slots = self.client.destinations(session, id, start, count)
                self._pairing.announced(session, message, slots)
            case RoundMessage():
                if isinstance(message, LookupResp | Ending):
                    self._prober.receive(session, message)
                self._pairing.receive(session, message)

    def _on_push(self, session: Session, push: Push) -> None:
        id = push.kv_request_id
        if (session, id) in self.client.rounds:
            return
        is_open = self.client.can_adopt and not self._resets
        claim = Claim(session.address, push.offer)
        if is_open and (fetch := self.owner.accept_push(claim, push.keys)):
            self.client.adopt(fetch, session, id, push.verify)
        else:
            self.context.counts["pushes_refused"] += 1
            session.send(AbortFetch(id, round_seq=0))

    def _answer_inquiry(self, sender: str) -> None:
        self.context.emit(Send(sender, self.sessions.greeting()))
        self.context.emit(Send(sender, Described(msgspec.json.encode(self.owner.status()))))
        if all(session.address != sender for session in self.sessions.all()):
            self.context.emit(HangUp(sender))

    # What the sessions ask

    def session_changed(self, session: Session) -> None:
        self._prober.session_changed(session)
        self.client.session_changed(session)
        self.server.session_changed(session)
        self._pairing.session_changed(session)
        self._lobby.session_changed(session)

    def is_busy(self, session: Session) -> bool:
        roles = (self._prober, self.client, self.server)
        return self._lobby.waits_for(session) or any(role.uses(session) for role in roles)

    def is_writing(self, session: Session) -> bool:
        return self.server.is_writing(session)
