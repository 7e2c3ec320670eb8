"""The table of sessions, and every transition of one.

    HANDSHAKE → READY → CLOSED        each side sends `connect`, and acknowledges the other's
    HANDSHAKE → CLOSED                the peer lacks the model, and says so each time it is asked
    HANDSHAKE → REFUSED → CLOSED      so does a stock peer, which is not asked again for a while
    RESTING → HANDSHAKE               the session that follows one with a stock peer

A session that replaces one with the same incarnation keeps our token: if each side answered a new
token with a new token, two nodes could chase each other for ever.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import chain

from p2p.core import stock
from p2p.core.clock import Timer
from p2p.core.effects import Context, Send
from p2p.core.health import Trouble
from p2p.core.keyspace import KeySpace
from p2p.core.layout import NO_MODEL, Layout, in_words
from p2p.core.messages import MAX_NUMBER, Connect, ConnectAck, Disconnect, Hello, Message
from p2p.core.reasons import Cause, Reason
from p2p.core.session.contacts import Contacts
from p2p.core.session.handshake import Meaning, greeting, meaning_of
from p2p.core.session.models import ServedModels, differences
from p2p.core.session.session import Session, SessionState
from transports import Loss, Lost
from transports.control import OUT_OF_DESCRIPTORS
from transports.log import logger, printable

FIRST_RETRY_S = 1.0  # For a `connect` that goes unanswered. Each later wait is twice as long.
MAX_NAMES = 64  # For one node. A request can spell a name in endless ways.
WRITES_POLL_S = 0.02  # How often a resting session looks for the end of its last one's writes.


class Sessions:
    def __init__(self, context: Context, on_change: Callable[[Session], None]) -> None:
        self._context, self._on_change = context, on_change
        self.models, self.contacts = ServedModels(), Contacts(context)
        self._by_token: dict[int, Session] = {}
        self.own_names = {context.address}

    def all(self) -> list[Session]:
        return list(self._by_token.values())

    def reach(self, space: KeySpace, name: str) -> Session | Cause:
        """The session with `name`, dialling if there is none, or why there can be none."""
        self._context.health.of(name)
        session = space.sessions.get(name)
        if session is None:
            if any(map(stock.is_paired, self.contacts.at(name))):
                return stock.paired_elsewhere(name)
            if limit := self._make_room(name):
                return Cause(Reason.OVERLOADED, f"this node has reached {limit}")
            session = self._open(space, name, {name})
            self._greet(session)
        session.used_at = self._context.now
        session.wanted = True
        return session

    # What arrives

    def receive(self, sender: str, message: Message) -> Session | None:
        """Handle the handshake. Returns the session if the message is one for the roles."""
        stamp = message.stamp
        session = self._by_token.get(stamp[1]) if stamp else self._stock_session(sender)
        if isinstance(message, Connect):
            self._on_connect(sender, message)
        elif isinstance(message, Disconnect) and message.answers in self._by_token:
            self._turned_away(self._by_token[message.answers], message.nearest)
        elif session is None:
            if stamp and not isinstance(message, Disconnect):
                self._disown(sender, theirs=stamp[0], ours=stamp[1])
        elif sender in session.names and session.accepts(message):
            session.translate(message)
            return self._on_message(session, message)
        return None

    def _stock_session(self, sender: str) -> Session | None:
        """The one that a message with no stamp belongs to."""
        unstamped = [session for session in self.contacts.at(sender) if not session.hello]
        return min(unstamped, key=stock.precedence, default=None)

    def lost(self, event: Lost, is_served: Callable[[Session], bool]) -> None:
        for session in self.contacts.at(event.peer):
            self._lost(session, event, is_served(session))

    def _lost(self, session: Session, event: Lost, is_served: bool) -> None:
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
        must_hear = event.loss is Loss.DROPPED and session.hello and is_served
        if must_hear or session.predecessor or (session.is_stock and session.writes):
            self.close(session)
        else:
            self._remove(session)

    def _on_message(self, session: Session, message: Message) -> Session | None:
        if isinstance(message, Disconnect):
            if session.state is SessionState.RESTING:
                session.theirs = None
            elif session.hello:
                self._remove(session)
            elif session.state is not SessionState.REFUSED:
                session.failure = stock.distrust(session)  # Then its NIXL cannot reach ours.
                self._rest(session, owes_disconnect=False)
            return None
        self._heard(session)
        if not isinstance(message, ConnectAck):
            session.expected_until = -math.inf
        # A stamp proves that the peer has our `connect`, even if its acknowledgement was lost.
        if session.state is SessionState.HANDSHAKE and (
            message.stamp or isinstance(message, ConnectAck)
        ):
            session.acknowledged = True
            self._maybe_ready(session)
        return session if session.state is SessionState.READY else None

    def _on_connect(self, sender: str, connect: Connect) -> None:
        hello = connect.kvpeer
        if hello and hello.incarnation == self._context.incarnation:
            self._met_ourselves(hello)
            return
        if (space := self._space_for(sender, connect)) is None:
            assert hello is not None
            nearest = self.models.nearest(connect.layout)
            self.contacts.send_and_linger(sender, Disconnect(hello.token, nearest))
            return
        session = space.sessions.get(sender)
        meaning = meaning_of(connect, session)
        if session is None:
            if hello and meaning is Meaning.ORPHANED:
                self._disown(sender, theirs=hello.token, ours=hello.answers)
            elif limit := self._make_room(sender, spare_newcomers=True):
                self._turn_away(sender, hello, limit)
            else:
                session = self._open(space, sender, {sender})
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

    def _space_for(self, sender: str, connect: Connect) -> KeySpace | None:
        if hello := connect.kvpeer:
            if dialled := self._by_token.get(hello.answers):
                self._learn_name(dialled, sender)
                return dialled.space
            return self.models.meant_by(sender, connect)
        # A stock peer has one session with us, and a second `connect` is fatal to it.
        ours = self._stock_session(sender)
        space = ours.space if ours else self.models.meant_by(sender, connect) or self.models.latest
        for other in self.contacts.at(sender):
            if other.space is not space:
                other.failure = stock.paired_elsewhere(sender)
                self._remove(other, hangs_up=False)
        return space

    def _accept(self, session: Session, connect: Connect, repeated: bool) -> None:
        session.theirs = connect
        hello = connect.kvpeer
        if distrust := stock.distrust(session):
            self._context.warn("stock peer", distrust.detail)
        # A second `connect` is fatal to a stock peer, and an answer needs no answer.
        if session.window is None or (hello and (hello.doubts or hello.answers != session.token)):
            self._greet(session)
        self._heard(session)
        if not repeated:
            session.weights = "" if hello else session.space.layout.weights
            if differences(session.space, connect):
                self._refuse(session, connect.layout)
        if session.state is SessionState.READY or (
            hello and session.state is SessionState.HANDSHAKE
        ):
            session.send(ConnectAck(self._context.address))
        self._maybe_ready(session)

    def _start_afresh(self, session: Session, hello: Hello | None) -> Session:
        if hello and session.hello and hello.incarnation == session.hello.incarnation:
            fresh = self._open(session.space, session.address, session.names, session.token)
            fresh.carry_on_from(session)
            # It may never greet, and must still try again, give up, or end when idle.
            fresh.greet_at = self._context.now + FIRST_RETRY_S
            self._review_at(fresh, self._context.now)
        else:
            del self._by_token[session.token]
            fresh = self._open(session.space, session.address, session.names)
        self._closed(session)
        return fresh

    def _learn_name(self, dialled: Session, name: str) -> None:
        """The peer that we dialled calls itself `name`. A session with that name serves both."""
        by_name = dialled.space.sessions
        known = by_name.get(name, dialled)
        known.names |= {name, *dialled.names}
        by_name.update(dict.fromkeys(known.names, known))
        if len(known.names) > MAX_NAMES:
            spare = min(known.names - {known.address, name, dialled.address})
            known.names.remove(spare)
            del by_name[spare]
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

    def _refuse(self, session: Session, theirs: Layout) -> None:
        session.state, session.failure = SessionState.REFUSED, self._lacking(session, theirs)
        self._review_at(session, session.started_at + self._context.settings.peer_timeout_s)
        self._on_change(session)

    def _turned_away(self, session: Session, nearest: Layout | None) -> None:
        if nearest is None:
            full = f"{session.address} has reached its max_peers, or has no descriptors"
            self._fail(session, Cause(Reason.OVERLOADED, full))
            return
        # It is not remembered, since an engine may bring the model at any moment. Asking again
        # costs one round trip, as any miss does.
        self._heard(session)
        self.contacts.linger(session.address)
        self._fail(session, self._lacking(session, nearest))

    def _lacking(self, session: Session, theirs: Layout) -> Cause:
        """Members of a fleet need not hold the same models, so this is no fault of the peer's."""
        ours, name = session.space.layout, session.address
        if NO_MODEL in (ours, theirs):
            detail = f"{name if theirs == NO_MODEL else 'this node'} has no model yet"
        else:
            how = in_words((ours.for_stock() if session.is_stock else ours).differences(theirs))
            detail = printable(f"{name} holds another model: {how or 'it states other fields'}")
        peer = self._context.health.get(name)  # A client has no record.
        if NO_MODEL not in (ours, theirs) and not (peer and peer.lacks == detail):
            self._context.warn("a peer lacks a model", detail)
        if peer:
            peer.lacks = detail
        return Cause(Reason.MISS, detail)

    def _turn_away(self, sender: str, hello: Hello | None, limit: str) -> None:
        self._context.warn("no room for a peer", f"turned {sender} away: this node is at {limit}")
        self.contacts.send_once(sender, Disconnect(answers=hello.token if hello else 0))

    def _disown(self, sender: str, theirs: int, ours: int) -> None:
        """The peer believes in a session that is gone. Opening a new one might evict another,
        whose late messages would do the same, and a full fleet would never come to rest.
        """
        if ours not in self._by_token:
            self.contacts.send_once(sender, Disconnect(stamp=(ours, theirs, MAX_NUMBER)))

    def _heard(self, session: Session) -> None:
        session.heard_at, session.used_at = self._context.awake.now, self._context.now
        peer = self._context.health.get(session.address)
        if peer and peer.trouble:
            peer.trouble = None
            logger.info("the peer %s is back", printable(peer.address))
            for each in self.contacts.at(session.address):
                self._on_change(each)

    # Opening and closing

    def _open(self, space: KeySpace, address: str, names: set[str], token: int = 0) -> Session:
        context = self._context
        token = token or context.incarnation + context.serial()
        session = Session(context, space, address, token, names, Timer(context.clock))
        session.started_at = session.used_at = context.now
        self._by_token[token] = session
        space.sessions.update(dict.fromkeys(names, session))
        self.contacts.add(session)
        return session

    def _greet(self, session: Session) -> None:
        waited_s = self._context.now - session.started_at
        session.greet_at = self._context.now + max(FIRST_RETRY_S, waited_s)
        self._review_at(session, self._context.now)
        self._send_greeting(session, answers=session.hello.token if session.hello else 0)

    def _send_greeting(self, session: Session, answers: int, doubts: bool = False) -> None:
        # The peer keeps whichever copy came first, so all copies name the same window.
        session.window = window = session.window or self._context.endpoint
        connect = greeting(self._context, session.space, window, session.token, answers, doubts)
        self._context.emit(Send(session.address, connect))

    def _maybe_ready(self, session: Session) -> None:
        if session.state is SessionState.HANDSHAKE and session.theirs and session.acknowledged:
            session.state = SessionState.READY
            if len(self.contacts.at(session.address)) == 1:
                logger.info("connected to the peer %s", printable(session.address))
            if peer := self._context.health.get(session.address):
                peer.lacks = ""
            if session.is_stock:
                session.send(ConnectAck(self._context.address))
            self._on_change(session)

    def limit_reached(self) -> str:
        if len(self.contacts.sessions) >= self._context.settings.max_peers:
            return "its max_peers"
        return (
            "" if self._context.has_descriptors() else "its limit on file descriptors (ulimit -n)"
        )

    def _make_room(self, address: str, spare_newcomers: bool = False) -> str:
        """The limit that leaves no room for another peer, if there is one."""
        if address in self.contacts.sessions or not (limit := self.limit_reached()):
            return ""
        is_short = not self._context.has_descriptors()

        def is_idle(session: Session) -> bool:
            # Unless newcomers are spared, each of a crowd would put out the last, unserved.
            is_new = is_short and spare_newcomers and self._context.now < session.expected_until
            return not (is_new or session.users or session.state is SessionState.RESTING)

        idle = [list(own) for own in self.contacts.sessions.values() if all(map(is_idle, own))]
        idle.sort(key=lambda own: max(session.used_at for session in own))
        # Sessions take more descriptors as they are used, so one for one would never catch up.
        for session in chain.from_iterable(idle[: 2 if is_short else 1]):
            session.send(Disconnect())
            self._remove(session)
        return "" if idle else limit

    def close(self, session: Session) -> None:
        """End a session, telling the peer as soon as that is safe."""
        if session.is_stock and session.state is not SessionState.REFUSED:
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
        resting = self._open(session.space, session.address, session.names)
        resting.state = SessionState.RESTING
        resting.greet_at = self._context.now + stock.REST_S
        resting.predecessor = session.predecessor or (session if owes_disconnect else None)
        self._review_at(resting, self._context.now)
        self._closed(session)

    def _remove(self, session: Session, hangs_up: bool = True) -> None:
        del self._by_token[session.token]
        for name in session.names:
            del session.space.sessions[name]
        self._closed(session)
        if hangs_up:
            self.contacts.hang_up_if_unused(session.address)

    def _closed(self, session: Session) -> None:
        session.state = SessionState.CLOSED
        session.predecessor = None
        session.timer.cancel()
        self.contacts.remove(session)
        self._on_change(session)

    # Time

    def _review_at(self, session: Session, at: float) -> None:
        session.timer.set(at, partial(self._review, session))

    def _review(self, session: Session) -> None:
        now, settings = self._context.now, self._context.settings
        give_up_at = session.started_at + settings.peer_timeout_s
        idle_at = session.used_at + settings.idle_timeout_s
        match session.state:
            case SessionState.RESTING:
                self._review_resting(session)
            case SessionState.HANDSHAKE if now >= give_up_at:
                if self._context.health.get(session.address):
                    stock.note_silence(session)
                self._fail(session, Cause(Reason.STALLED, f"{session.address} did not shake hands"))
            case SessionState.HANDSHAKE if now >= session.greet_at:
                self._greet(session)
            case SessionState.HANDSHAKE:
                self._review_at(session, min(give_up_at, session.greet_at))
            case SessionState.REFUSED:
                self._remove(session)
            case SessionState.READY if now < idle_at:
                self._review_at(session, idle_at)
            case SessionState.READY if session.users:
                self._review_at(session, now + settings.idle_timeout_s)
            case SessionState.READY:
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
        session.state, session.started_at = SessionState.HANDSHAKE, self._context.now
        if session.theirs:
            self._accept(session, session.theirs, repeated=False)
        else:
            self._greet(session)
