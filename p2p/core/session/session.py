"""One conversation with one peer about one model. `table.py` opens and closes them."""

import math
from dataclasses import dataclass, field
from enum import Enum, auto

from p2p.core.clock import Timer
from p2p.core.effects import Context, Send
from p2p.core.keyspace import KeySpace
from p2p.core.layout import masked
from p2p.core.messages import Connect, FetchBlocks, Hello, Lookup, LookupResp, Message, Push
from p2p.core.reasons import Cause
from transports import Endpoint
from transports.data import Path, Reach

_WITH_KEYS = (Lookup, LookupResp, FetchBlocks, Push)


class SessionState(Enum):
    RESTING = auto()  # After a session with a stock peer: nothing may be sent yet.
    HANDSHAKE = auto()
    READY = auto()
    REFUSED = auto()  # The handshake showed that the two cannot work together.
    CLOSED = auto()


@dataclass(eq=False)
class Session:
    context: Context
    space: KeySpace
    address: str  # Where we dial.
    token: int
    names: set[str]  # That, and any other name known to mean the same peer.
    timer: Timer
    state: SessionState = SessionState.HANDSHAKE
    theirs: Connect | None = None
    window: Endpoint | None = None  # The one that our `connect` named.
    weights: str = ""  # Those that a stock peer is taken to have.
    origin: str = ""  # The IP that it last called from.
    path: Path | None = None  # The one that the latest blocks took, either way.
    acknowledged: bool = False
    failure: Cause | None = None  # Set when dialling again would not help.
    predecessor: "Session | None" = None  # A stock session that still needs its `disconnect`.
    proven: int = 0  # The peer's latest token seen in a stamp. It and older ones cannot return.
    wanted: bool = False  # Someone asked for this peer while the session was resting.
    expected_until: float = -math.inf  # It dialled us, and its first request is on its way.
    users: int = 0  # Requests and rounds that need it, in either role.
    writes: int = 0  # Ours to this peer that have not ended.
    heard_at: float = -math.inf  # On the clock that stops while this node is paused.
    used_at: float = 0.0
    started_at: float = 0.0
    greet_at: float = math.inf
    _sent: int = field(default=0, repr=False)
    _received: int = field(default=0, repr=False)

    @property
    def hello(self) -> Hello | None:
        return self.theirs.kvpeer if self.theirs else None

    @property
    def is_stock(self) -> bool:
        return self.theirs is not None and self.theirs.kvpeer is None

    @property
    def reach(self) -> Reach | None:
        """The peer's, if both take tickets."""
        return self.hello.reach if self.hello and self.context.reach else None

    def carry_on_from(self, old: "Session") -> None:
        """This session has the token of `old`, and the peer remembers what went with that."""
        self.window, self.proven, self._sent = old.window, old.proven, old._sent

    def send(self, message: Message) -> None:
        """Does nothing once the session is closed, so rounds that outlive it need not check."""
        if self.state is SessionState.CLOSED:
            return
        if self.hello:
            self._sent += 1
            message.stamp = (self.token, self.hello.token, self._sent)
        if isinstance(message, _WITH_KEYS):
            message.keys = masked(self.space.outward(message.keys), self.weights)
        self.context.emit(Send(self.address, message))

    def translate(self, message: Message) -> None:
        """Make its keys ours. The peer's lack the model's id, and a stock peer's the weights."""
        if isinstance(message, _WITH_KEYS):
            message.keys = self.space.inward(masked(message.keys, self.weights))

    def accepts(self, message: Message) -> bool:
        """False for a message that is repeated, overtaken, or from another session.

        A repeated fetch would have the server write into slots that have since been reused.
        """
        if not self.hello or not message.stamp:
            return not self.hello and not message.stamp
        sender, receiver, count = message.stamp
        if (sender, receiver) != (self.hello.token, self.token) or count <= self._received:
            return False
        self._received, self.proven = count, sender
        return True
