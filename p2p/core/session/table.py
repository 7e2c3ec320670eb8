"""The table of sessions, and every transition of one.

    HANDSHAKE → READY → CLOSED        each side sends `connect`, and acknowledges the other's
    HANDSHAKE → REFUSED → CLOSED      the layouts differ; remembered for a while
    RESTING → HANDSHAKE               the session that follows one with a stock peer

A session that replaces one with the same incarnation keeps our token: if each side answered a new
token with a new token, two nodes could chase each other for ever.
"""

import math
from collections.abc import Callable
from functools import partial

from p2p.core import stock
from p2p.core.clock import Timer
from p2p.core.effects import Context, HangUp, Send
from p2p.core.health import Trouble
from p2p.core.layout import NO_MODEL, Layout, in_words
from p2p.core.log import printable
from p2p.core.messages import MAX_NUMBER, VERSION, Connect, ConnectAck, Disconnect, Hello, Message
from p2p.core.reasons import Cause, Reason
from p2p.core.session.handshake import Meaning, meaning_of
from p2p.core.session.session import Session, State
from transports import Loss, Lost
from transports.control import OUT_OF_DESCRIPTORS

FIRST_RETRY_S = 1.0  # For a `connect` that goes unanswered. Each later wait is twice as long.
MAX_NAMES = 64  # For one node. A request can spell a name in endless ways.
WRITES_POLL_S = 0.02  # How often a resting session looks for the end of its last one's writes.


class Sessions:
    def __init__(
        self, context: Context, layout: Callable[[], Layout], on_change: Callable[[Session], None]
    ) -> None:
        self._context, self._layout, self._on_change = context, layout, on_change
        self._by_name: dict[str, Session] = {}
        self._by_token: dict[int, Session] = {}
        self.own_names = {context.address}

    def all(self) -> list[Session]:
        return list(self._by_token.values())

    def get(self, name: str) -> Session | None:
        return self._by_name.get(name)

    def reach(self, name: str) -> Session | Cause:
        """The session with `name`, dialling if there is none, or why there is no room for one."""
        self._context.health.of(name)
        session = self._by_name.get(name)
        if session is None:
            if limit := self._make_room():
                return Cause(Reason.OVERLOADED, f"this node has reached {limit}")
            session = self._open(name, {name})
            self._greet(session)
        session.used_at = self._context.now
        session.wanted = True
        return session

    def greeting(self, token: int = 0, answers: int = 0, doubts: bool = False) -> Connect:
        context, layout, window = self._context, self._layout(), self._context.endpoint
        stall_s = context.settings.stall_timeout_s
        hello = Hello(VERSION, context.incarnation, token, stall_s, dict(layout.fields))
        hello.answers, hello.doubts, hello.fingerprint = answers, doubts, layout.fingerprint
        return Connect(
            peer_id=context.address,
            agent_metadata=window.metadata,
            base_addr=window.base_addr,
            num_blocks=window.num_blocks,
            block_len=window.block_len,
            hash_seed=layout.hash_seed,
            config_fingerprint=layout.for_stock().fingerprint,
            kvpeer=hello,
        )

    # What arrives

    def receive(self, sender: str, message: Message) -> Session | None:
        """Handle the handshake. Returns the session if the message is one for the roles."""
        session = self._by_name.get(sender)
        if isinstance(message, Connect):
            self._on_connect(sender, message)
        elif isinstance(message, Disconnect) and message.answers in self._by_token:
            full = Cause(
                Reason.OVERLOADED, f"{sender} has reached its max_peers, or has no descriptors"
            )
            self._fail(self._by_token[message.answers], full)
        elif session is None:
            if message.stamp and not isinstance(message, Disconnect):
                self._disown(sender, theirs=message.stamp[0], ours=message.stamp[1])
        elif session.accepts(message):
            session.translate(message)
            return self._on_message(session, message)
        return None

    def lost(self, event: Lost, is_served: Callable[[Session], bool]) -> None:
        session = self._by_name.get(event.peer)
        if session is None or session.address != event.peer:
            return
        health = self._context.health
        # Only a refusal shows that dialling a silent peer no longer costs a wait.
        is_silent = event.loss is Loss.DROPPED and health.is_silent(session.address)
        reason = Reason.DENIED if event.loss is Loss.DENIED else Reason.UNREACHABLE
        if event.loss is Loss.REFUSED and OUT_OF_DESCRIPTORS in event.detail:
            reason = Reason.OVERLOADED
        elif health.get(session.address) and not is_silent:
            health.mark(session.address, Trouble.DOWN)
        session.failure = Cause(reason, f"{event.peer}: {event.detail}")
        # A client's own connection may be whole, and then it would take our silence for a stall.
        must_hear = event.loss is Loss.DROPPED and session.hello and is_served(session)
        if must_hear or session.predecessor or (session.is_stock and session.writes):
            self.close(session)
        else:
            self._remove(session)

    def _on_message(self, session: Session, message: Message) -> Session | None:
        if isinstance(message, Disconnect):
            if session.state is State.RESTING:
                session.theirs = None
            elif session.hello:
                self._remove(session)
            elif session.state is not State.REFUSED:
                self._rest(session, owes_disconnect=False)
            return None
        self._heard(session)
        if not isinstance(message, ConnectAck):
            session.expected_until = -math.inf
        # A stamp proves that the peer has our `connect`, even if its acknowledgement was lost.
        if session.state is State.HANDSHAKE and (message.stamp or isinstance(message, ConnectAck)):
            session.acknowledged = True
            self._maybe_ready(session)
        return session if session.state is State.READY else None

    def _on_connect(self, sender: str, connect: Connect) -> None:
        hello = connect.kvpeer
        if hello and hello.incarnation == self._context.incarnation:
            self._met_ourselves(hello)
            return
        if hello and hello.answers in self._by_token:
            self._learn_name(self._by_token[hello.answers], sender)
        session = self._by_name.get(sender)
        meaning = meaning_of(connect, session)
        if session is None:
            if hello and meaning is Meaning.ORPHANED:
                self._disown(sender, theirs=hello.token, ours=hello.answers)
            elif limit := self._make_room(spare_newcomers=True):
                self._turn_away(sender, hello, limit)
            else:
                session = self._open(sender, {sender})
                session.expected_until = self._context.now + self._context.settings.stall_timeout_s
                self._accept(session, connect, repeated=False)
            return
        match meaning:
            case Meaning.EARLY:
                session.theirs = connect
            case Meaning.DOUBTFUL if hello:
                self._send_greeting(session, answers=hello.token, doubts=True)
            case Meaning.REPLACES:
                self._accept(self._start_afresh(session, hello), connect, repeated=False)
            case Meaning.FIRST | Meaning.REPEATED:
                self._accept(session, connect, repeated=meaning is Meaning.REPEATED)

    def _accept(self, session: Session, connect: Connect, repeated: bool) -> None:
        session.theirs = connect
        hello = connect.kvpeer
        # A second `connect` is fatal to a stock peer, and an answer needs no answer.
        if session.window is None or (hello and (hello.doubts or hello.answers != session.token)):
            self._greet(session)
        self._heard(session)
        if not repeated:
            ours = self._layout()
            session.weights = "" if hello else ours.weights
            if differences := (ours if hello else ours.for_stock()).differences(connect.layout):
                self._refuse(session, connect.layout, differences)
        if session.state is State.READY or (hello and session.state is State.HANDSHAKE):
            session.send(ConnectAck(self._context.address))
        self._maybe_ready(session)

    def _start_afresh(self, session: Session, hello: Hello | None) -> Session:
        if hello and session.hello and hello.incarnation == session.hello.incarnation:
            fresh = self._open(session.address, session.names, session.token)
            fresh.carry_on_from(session)
            # It may never greet, and must still try again, give up, or end when idle.
            fresh.greet_at = self._context.now + FIRST_RETRY_S
            self._review_at(fresh, self._context.now)
        else:
            del self._by_token[session.token]
            fresh = self._open(session.address, session.names)
        self._closed(session)
        return fresh

    def _learn_name(self, dialled: Session, name: str) -> None:
        """The peer that we dialled calls itself `name`. A session with that name serves both."""
        known = self._by_name.get(name, dialled)
        known.names |= {name, *dialled.names}
        self._by_name.update(dict.fromkeys(known.names, known))
        if len(known.names) > MAX_NAMES:
            spare = min(known.names - {known.address, name, dialled.address})
            known.names.remove(spare)
            del self._by_name[spare]
        if len(known.names) > 1:
            self._context.health.merge(known.address, known.names)
        if dialled is not known:
            dialled.names = set()
            self._remove(dialled)

    def _met_ourselves(self, hello: Hello) -> None:
        if session := self._by_token.get(hello.token):
            if len(self.own_names) < MAX_NAMES:
                self.own_names.add(session.address)
            self._fail(session, Cause(Reason.MISS, f"{session.address} is this node itself"))

    def _refuse(
        self, session: Session, theirs: Layout, differences: dict[str, tuple[object, object]]
    ) -> None:
        session.state = State.REFUSED
        if NO_MODEL in (theirs, self._layout()):  # Every host starts so, and nothing is amiss.
            who = session.address if theirs == NO_MODEL else "this node"
            session.failure = Cause(Reason.MISS, f"{who} has no model yet")
        else:
            said = printable(f"{session.address}: {in_words(differences)}")
            session.failure = Cause(Reason.INCOMPATIBLE, said)
            self._context.warn("incompatible peer", session.failure.detail)
        self._review_at(session, session.started_at + self._context.settings.peer_timeout_s)
        self._on_change(session)

    def _turn_away(self, sender: str, hello: Hello | None, limit: str) -> None:
        self._context.warn("no room for a peer", f"turned {sender} away: this node is at {limit}")
        self._context.emit(Send(sender, Disconnect(answers=hello.token if hello else 0)))
        self._context.emit(HangUp(sender))

    def _disown(self, sender: str, theirs: int, ours: int) -> None:
        """The peer believes in a session that is gone. Opening a new one might evict another,
        whose late messages would do the same, and a full fleet would never come to rest.
        """
        if ours not in self._by_token:
            self._context.emit(Send(sender, Disconnect(stamp=(ours, theirs, MAX_NUMBER))))
            self._context.emit(HangUp(sender))

    def _heard(self, session: Session) -> None:
        session.heard_at, session.used_at = self._context.awake.now, self._context.now
        peer = self._context.health.get(session.address)
        if peer and peer.trouble:
            peer.trouble = None
            self._on_change(session)

    # Opening and closing

    def _open(self, address: str, names: set[str], token: int = 0) -> Session:
        context = self._context
        token = token or context.incarnation + context.serial()
        session = Session(context, address, token, names, Timer(context.clock), used_at=context.now)
        session.started_at = context.now
        self._by_token[token] = session
        self._by_name.update(dict.fromkeys(names, session))
        return session

    def _greet(self, session: Session) -> None:
        waited_s = self._context.now - session.started_at
        session.greet_at = self._context.now + max(FIRST_RETRY_S, waited_s)
        self._review_at(session, self._context.now)
        self._send_greeting(session, answers=session.hello.token if session.hello else 0)

    def _send_greeting(self, session: Session, answers: int, doubts: bool = False) -> None:
        # The peer keeps whichever copy came first, so all copies name the same window.
        session.window = window = session.window or self._context.endpoint
        connect = self.greeting(session.token, answers, doubts)
        connect.agent_metadata, connect.base_addr = window.metadata, window.base_addr
        self._context.emit(Send(session.address, connect))

    def _maybe_ready(self, session: Session) -> None:
        if session.state is State.HANDSHAKE and session.theirs and session.acknowledged:
            session.state = State.READY
            if session.is_stock:
                session.send(ConnectAck(self._context.address))
            self._on_change(session)

    def limit_reached(self) -> str:
        if len(self._by_token) >= self._context.settings.max_peers:
            return "its max_peers"
        return (
            "" if self._context.has_descriptors() else "its limit on file descriptors (ulimit -n)"
        )

    def _make_room(self, spare_newcomers: bool = False) -> str:
        """The limit that leaves no room for another session, if there is one."""
        if not (limit := self.limit_reached()):
            return ""
        idle = [s for s in self.all() if s.state is not State.RESTING and not s.users]
        is_short = not self._context.has_descriptors()
        if is_short and spare_newcomers:  # Or each of a crowd would put out the last, unserved.
            idle = [s for s in idle if self._context.now >= s.expected_until]
        if not idle:
            return limit
        # Sessions take more descriptors as they are used, so one for one would never catch up.
        for session in sorted(idle, key=lambda session: session.used_at)[: 2 if is_short else 1]:
            session.send(Disconnect())
            self._remove(session)
        return ""

    def close(self, session: Session) -> None:
        """End a session, telling the peer as soon as that is safe."""
        if session.is_stock and session.state is not State.REFUSED:
            self._rest(session, owes_disconnect=True)
        elif session.predecessor:
            self._rest(session, owes_disconnect=False)
        else:
            if session.hello:
                session.send(Disconnect())
            self._remove(session)

    def _fail(self, session: Session, cause: Cause) -> None:
        session.failure = cause
        self.close(session)

    def _rest(self, session: Session, owes_disconnect: bool) -> None:
        del self._by_token[session.token]
        resting = self._open(session.address, session.names)
        resting.state = State.RESTING
        resting.greet_at = self._context.now + stock.REST_S
        resting.predecessor = session.predecessor or (session if owes_disconnect else None)
        self._review_at(resting, self._context.now)
        self._closed(session)

    def _remove(self, session: Session) -> None:
        del self._by_token[session.token]
        for name in session.names:
            del self._by_name[name]
        self._context.emit(HangUp(session.address))
        self._closed(session)

    def _closed(self, session: Session) -> None:
        session.state = State.CLOSED
        session.predecessor = None
        session.timer.cancel()
        self._on_change(session)

    # Time

    def _review_at(self, session: Session, at: float) -> None:
        session.timer.set(at, partial(self._review, session))

    def _review(self, session: Session) -> None:
        now, settings = self._context.now, self._context.settings
        give_up_at = session.started_at + settings.peer_timeout_s
        idle_at = session.used_at + settings.idle_timeout_s
        match session.state:
            case State.RESTING:
                self._review_resting(session)
            case State.HANDSHAKE if now >= give_up_at:
                if not session.is_stock and self._context.health.get(session.address):
                    self._context.health.mark(session.address, Trouble.SILENT)
                self._fail(session, Cause(Reason.STALLED, f"{session.address} did not shake hands"))
            case State.HANDSHAKE if now >= session.greet_at:
                self._greet(session)
            case State.HANDSHAKE:
                self._review_at(session, min(give_up_at, session.greet_at))
            case State.REFUSED:
                self._remove(session)
            case State.READY if now < idle_at:
                self._review_at(session, idle_at)
            case State.READY if session.users:
                self._review_at(session, now + settings.idle_timeout_s)
            case State.READY:
                self.close(session)

    def _review_resting(self, session: Session) -> None:
        if session.predecessor:
            if session.predecessor.writes:
                self._review_at(session, self._context.now + WRITES_POLL_S)
                return
            session.predecessor = session.theirs = None
            session.greet_at = self._context.now + stock.REST_S
            session.send(Disconnect())
        if self._context.now < session.greet_at:
            self._review_at(session, session.greet_at)
            return
        if not session.wanted and not session.theirs:
            self._remove(session)
            return
        session.state, session.started_at = State.HANDSHAKE, self._context.now
        if session.theirs:
            self._accept(session, session.theirs, repeated=False)
        else:
            self._greet(session)
