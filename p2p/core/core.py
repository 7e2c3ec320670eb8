"""The protocol of one node: both roles, for all of its models, over one table of sessions."""

import math
from collections.abc import Callable

import msgspec

from p2p.core import stock
from p2p.core.admin import Admin, Caller, Host
from p2p.core.client.fetcher import Fetcher
from p2p.core.client.liveness import Liveness
from p2p.core.client.notices import Notices
from p2p.core.client.prober import Prober
from p2p.core.client.waitlist import Waiter, Waitlist
from p2p.core.clock import Timer
from p2p.core.effects import Context, Send, Unpin
from p2p.core.keyspace import KeySpace
from p2p.core.messages import (
    AbortFetch,
    AdminReply,
    AdminRequest,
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
from p2p.core.ordering import ReceiveOrder
from p2p.core.reasons import CANCELLED, Cause, Reason
from p2p.core.requests import TURN_KEYS, Claim, Fetch, Probe
from p2p.core.server.server import Server
from p2p.core.session.handshake import greeting
from p2p.core.session.models import differences
from p2p.core.session.session import Session, SessionState
from p2p.core.session.table import Sessions
from transports import Completion, Lost

# On a reset, healthy peers get this long to end their writes before a fence does.
RESET_GRACE_S = 0.5
RESET_POLL_S = 0.005


class Core:
    host: Host  # Set by the driver when it starts.

    def __init__(self, context: Context) -> None:
        self.context = context
        self.sessions = Sessions(context, self._session_changed)
        self.models = self.sessions.models
        self._liveness = Liveness(context, lambda session: waitlist.session_changed(session))
        self._waitlist = waitlist = Waitlist(context, self.sessions, self._liveness.has_room)
        self._spent = spent = stock.SpentOffers(context)
        self._notices = Notices(context, waitlist, spent)
        self._prober = Prober(context, waitlist, self._liveness)
        self._fetcher = Fetcher(context, self.sessions, waitlist, self._liveness, spent)
        self._server = Server(context)
        self.offers = self._server.offers
        self._receives = ReceiveOrder(context, self._fetcher.receive)
        self.admin = Admin(context, self.sessions.contacts)
        self._resets: list[Callable[[], None]] = []

    # Its models

    def add_model(self, space: KeySpace, is_latest: bool) -> None:
        """A peer that was given another model for lack of this one must ask again."""
        self.models.add(space, is_latest)
        for session in self.sessions.all():
            theirs = session.theirs
            if not theirs or session.space is space or session.state is SessionState.RESTING:
                continue
            if session.is_stock:  # It cannot state its weights, and is taken to have the latest.
                is_meant = is_latest and not differences(space, theirs)
            else:
                is_meant = theirs.layout.id == space.layout.id
            if is_meant:
                self.sessions.close(session)

    def remove_model(self, space: KeySpace) -> None:
        self.models.remove(space)
        self.end_sessions(space)

    def end_sessions(self, space: KeySpace) -> None:
        """Its layout has changed or gone, so every verdict on a peer is void, on both sides."""
        for session in dict.fromkeys(space.sessions.values()):
            if session.state is not SessionState.RESTING:
                self.sessions.close(session)

    # As a client

    def probe(self, probe: Probe) -> None:
        self._prober.start(probe)

    def fetch(self, fetch: Fetch) -> None:
        self._fetcher.start(fetch)
        if self._resets:
            self.cancel(fetch)

    def cancel(self, request: Probe | Fetch, cause: Cause = CANCELLED) -> None:
        if isinstance(request, Probe):
            self._prober.end(request, cause)
        else:
            self._fetcher.stop(request, cause)

    def busy_at(self, request: Probe | Fetch) -> float:
        """When its peer last said that it was only busy, on the `awake` clock."""
        if isinstance(request, Probe):
            return self._prober.busy_at(request)
        return self._fetcher.busy_at(request)

    def keep(self, claim: Claim) -> None:
        self._notices.keep(claim)

    def release(self, claim: Claim) -> None:
        if self.is_self(claim.peer):
            self.offers.release(claim.offer, claim.reader, claim.readers)
        else:
            self._notices.release(claim)

    def greet(self, name: str) -> None:
        """Dial a peer only to learn how it is, if that takes no other's place."""
        if not self.sessions.contacts.at(name) and not self.sessions.limit_reached():
            self.sessions.reach(self.models.latest, name)

    def is_self(self, name: str) -> bool:
        return name in self.sessions.own_names

    def is_stock(self, space: KeySpace, name: str) -> bool | None:
        """None until a handshake has shown it."""
        for session in (space.sessions.get(name), *self.sessions.contacts.at(name)):
            if session and session.theirs:
                return session.is_stock
        return None

    def is_spent(self, fetch: Fetch) -> bool:
        """Whether it was the one fetch that a stock producer allows for an offer."""
        return self._spent.has(fetch.peer, fetch.offer)

    # As a producer

    def open_offer(self, id: str, will_end: bool = False) -> None:
        self.offers.open(id, will_end)

    def add_to_offer(self, id: str, keys: list[bytes], unpin: Unpin) -> None:
        self.offers.add(id, keys, unpin)

    def end_offer(self, id: str, aborted: bool = False) -> None:
        self.offers.end(id, Reason.ABORTED if aborted else Reason.MISS)

    def push(self, space: KeySpace, peer: str, offer: str, keys: list[bytes]) -> None:
        def warn(cause: Cause) -> None:
            self.context.warn("push not sent", f"{offer!r}: {cause}")

        def send(session: Session) -> None:
            self._server.push(session, offer, keys)

        self._waitlist.join(Waiter(space, peer, send, warn, is_patient=True))

    # As a whole

    def reset(self, on_done: Callable[[], None]) -> None:
        """End everything. `on_done` is called once no peer can read or write any slot."""
        self._resets.append(on_done)
        self.context.fence_by = min(self.context.fence_by, self.context.now + RESET_GRACE_S)
        self._prober.end_all(CANCELLED)
        self.admin.end_all(CANCELLED)
        self._fetcher.stop_all(CANCELLED)
        self._server.drain_all()
        self._finish_resets()

    def _finish_resets(self) -> None:
        if len(self._fetcher) or self._server.rounds:
            Timer(self.context.clock).set_in(RESET_POLL_S, self._finish_resets)
            return
        self.context.fence_by, self._server.is_serving = math.inf, True
        while self._resets:
            self.context.soon(self._resets.pop())  # After the unpinning that is already queued.

    @property
    def quarantined_slots(self) -> int:
        return self._fetcher.quarantine.slots

    @property
    def queued_bytes(self) -> int:
        return self._server.queued_bytes

    def tables(self) -> dict[str, int]:
        """The size of every table that is empty when the node is idle."""
        return {
            "waiting_for_sessions": len(self._waitlist),
            "probes": len(self._prober),
            "fetches": len(self._fetcher),
            "client_rounds": len(self._fetcher.rounds),
            "server_rounds": self._server.rounds,
            "offers": len(self.offers),
            "receives": len(self._receives),
            "admin_requests": len(self.admin),
        }

    # What the driver brings

    def receive(self, sender: str, frame: bytes, origin: str = "") -> None:
        try:
            message = decode(frame)
        except WireError as error:
            self.context.warn("bad message", f"{sender}: {error}")
            return
        if isinstance(message, Connect) and message.kvpeer and message.kvpeer.inquiry:
            self._answer_inquiry(sender)
        elif isinstance(message, AdminRequest | AdminReply):
            self.admin.receive(self.host, Caller(sender, origin), message)
        elif session := self.sessions.receive(sender, message):
            session.origin = origin
            self._route(session, message)
        elif isinstance(message, Announce):
            self._receives.announced_late(message)

    def lost(self, event: Lost) -> None:
        self.sessions.lost(event, self._server.is_working_for)
        self.admin.lost(event)

    def completed(self, completion: Completion) -> None:
        self._server.completed(completion)
        self._receives.completed(completion)

    def _route(self, session: Session, message: Message) -> None:
        match message:
            case Lookup(damaged=True):
                self.context.call(session.space.owner.recheck, message.keys[:TURN_KEYS])
            case Lookup():
                self._server.look_up(session, message)
            case FetchBlocks():
                self._server.fetch(session, message)
            case AbortFetch():
                self._server.abort(session, message)
            case BadRequest():
                self._server.refuse_malformed(session, message)
            case Keep():
                self.offers.keep(message.offer, message.for_s)
            case Release():
                self.offers.release(message.offer, message.reader, message.readers)
            case Working():
                self._liveness.noticed(session, message)
            case Push() if self.context.ordered:
                self._on_push(session, message)
            case Announce(kv_request_id=id, start=start, count=count) if self.context.ordered:
                slots = self._fetcher.destinations(session, id, start, count)
                self._receives.announced(session, message, slots)
            case RoundMessage():
                self._liveness.heard(session, message.kv_request_id)
                if isinstance(message, LookupResp | Ending):
                    self._prober.receive(session, message)
                self._receives.receive(session, message)

    def _on_push(self, session: Session, push: Push) -> None:
        id = push.kv_request_id
        if (session, id) in self._fetcher.rounds:
            return
        is_open = self._fetcher.window_is_open and not self._resets
        claim = Claim(session.space, session.address, push.offer)
        if is_open and (fetch := session.space.owner.accept_push(claim, push.keys)):
            self._fetcher.adopt(fetch, session, id, push.verify)
        else:
            self.context.counts["pushes_refused"] += 1
            session.send(AbortFetch(id, round_seq=0))

    def _answer_inquiry(self, sender: str) -> None:
        context, status = self.context, msgspec.json.encode(self.host.describe())
        context.emit(Send(sender, greeting(context, self.models.latest, context.endpoint)))
        self.sessions.contacts.send_once(sender, Described(status))

    def _session_changed(self, session: Session) -> None:
        if session.state is SessionState.CLOSED:
            self._liveness.session_closed(session)
            self._server.session_closed(session)
            self._receives.session_closed(session)
        self._waitlist.session_changed(session)
