"""The peers that the link has a way open to. All of a peer's models share that one way."""

from functools import partial

from p2p.core.clock import Timer
from p2p.core.effects import Context, HangUp, Send
from p2p.core.messages import Message
from p2p.core.session.session import Session

MAX_LINGERING = 256  # Those that have a connection, and no session.
LINGER_S = 5.0  # Longer than the rest between two pieces of a copy.


class Contacts:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.sessions: dict[str, list[Session]] = {}  # By the address that they dial.
        self._lingering: dict[str, Timer] = {}

    def at(self, address: str) -> list[Session]:
        return list(self.sessions.get(address, ()))

    def add(self, session: Session) -> None:
        self.sessions.setdefault(session.address, []).append(session)

    def remove(self, session: Session) -> None:
        self.sessions[session.address].remove(session)
        if not self.sessions[session.address]:
            del self.sessions[session.address]

    def send_once(self, peer: str, message: Message) -> None:
        """Outside any session, to a peer that will hear no more."""
        self._context.emit(Send(peer, message))
        self.hang_up_if_unused(peer)

    def send_and_linger(self, peer: str, message: Message) -> None:
        self._context.emit(Send(peer, message))
        self.linger(peer)

    def linger(self, peer: str) -> None:
        """More may soon be said outside a session, and connecting again takes far longer."""
        timer = self._lingering.pop(peer, None) or Timer(self._context.clock)
        self._lingering[peer] = timer
        timer.set_in(LINGER_S, partial(self._stop_lingering, peer))
        if len(self._lingering) > MAX_LINGERING:
            self._stop_lingering(next(iter(self._lingering)))

    def hang_up_if_unused(self, peer: str) -> None:
        if peer not in self.sessions and peer not in self._lingering:
            self._context.emit(HangUp(peer))

    def _stop_lingering(self, peer: str) -> None:
        self._lingering.pop(peer).cancel()
        self.hang_up_if_unused(peer)
