"""What the core asks of the driver, and the context that every part of the core shares."""

import math
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import ParamSpec

from p2p.core.clock import Action, Clock
from p2p.core.health import Health
from p2p.core.keyspace import KeySpace
from p2p.core.messages import Message
from p2p.core.settings import Settings
from transports import Endpoint, Write
from transports.data import Reach
from transports.log import RateLimitedLog
from transports.ordered import Receive

P = ParamSpec("P")

Unpin = Callable[[], None]
NO_ROOM = -3  # In place of a slot: the block is on the disk, and the pool has no room for it now.


@dataclass(slots=True)
class Send:
    peer: str
    message: Message


@dataclass(slots=True)
class HangUp:
    peer: str


@dataclass(slots=True)
class Find:
    """Ask the pool's owner for blocks. It replies once, on the driver's thread, now or later.

    The reply has a slot, None or `NO_ROOM` for each key and, if anything was pinned, the way to
    unpin it.
    """

    space: KeySpace
    keys: Sequence[bytes]
    pin: bool
    reply: Callable[[Sequence[int | None], Unpin | None], None]
    is_use: bool = True  # A background copy does not make a block any more valuable.


@dataclass(slots=True)
class Checksum:
    """The reply is None if the blocks could not be summed."""

    space: KeySpace
    keys: Sequence[bytes]
    slots: Sequence[int]
    reply: Callable[[bytes | None], None]
    is_stored: bool = False  # The sums that were kept when the blocks were stored will do.
    known: list[int] | None = None  # Those that were taken as the blocks arrived, and 0 for others.


@dataclass(slots=True)
class IssueTicket:
    """Let blocks come over TCP into these slots. Any that are summed on the way go in `sums`."""

    id: str
    space: KeySpace
    keys: Sequence[bytes]
    slots: Sequence[int]
    sums: list[int] | None


@dataclass(slots=True)
class RevokeTicket:
    """It takes effect before any later effect does."""

    id: str


@dataclass(slots=True)
class Detach:
    target: Endpoint


@dataclass(slots=True)
class FenceWrites:
    write_ids: list[int]


@dataclass(slots=True)
class FenceWindow:
    """The reply is the new window, or None if the fence failed."""

    reply: Callable[[Endpoint | None], None]


@dataclass(slots=True)
class ReuseWindow:
    """Every peer that was asked to write to this fenced window has said that it has stopped."""

    window: Endpoint


@dataclass(slots=True)
class Call:
    """A callback into the pool's owner, put off so that it may call the core in its turn."""

    action: Callable[[], object]


Effect = (
    Send
    | HangUp
    | Find
    | Checksum
    | Write
    | Receive
    | IssueTicket
    | RevokeTicket
    | Detach
    | FenceWrites
    | FenceWindow
    | ReuseWindow
    | Call
)


@dataclass
class Context:
    address: str
    incarnation: int
    settings: Settings
    endpoint: Endpoint  # The window that peers write through now. Each model has its own stride.
    ordered: bool = False  # Every write needs a matching receive.
    clock: Clock = field(default_factory=Clock)
    # This one stands still while the node is paused. It times the waits that end by blaming a peer.
    awake: Clock = field(default_factory=Clock)
    reach: Reach | None = None  # None if the transport takes no tickets.
    is_behind: bool = False  # Messages have arrived that are yet to be read.
    fence_by: float = math.inf  # During a reset, when to stop waiting for writes to end.
    foreground_at: float = -math.inf  # When blocks last moved for anything but a background copy.
    # Two questions that only the driver can answer.
    has_descriptors: Callable[[], bool] = lambda: True  # Enough for one more peer.
    needs_new_window: Callable[[], bool] = lambda: False  # No new peer can reach this one.
    effects: deque[Effect] = field(default_factory=deque)
    chores: deque[Action] = field(default_factory=deque)
    counts: Counter[str] = field(default_factory=Counter)
    _log: RateLimitedLog = field(default_factory=RateLimitedLog)
    _serial: int = 0

    def __post_init__(self) -> None:
        self.health = Health(self.clock, forgive_after_s=self.settings.idle_timeout_s)

    @property
    def now(self) -> float:
        return self.clock.now

    def serial(self) -> int:
        """A number that this node has not used before, larger than all that it has."""
        self._serial += 1
        return self._serial

    def new_id(self) -> str:
        return f"{self.incarnation:x}-{self.serial()}"

    def emit(self, effect: Effect) -> None:
        self.effects.append(effect)

    def call(self, action: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        self.effects.append(Call(partial(action, *args, **kwargs)))

    def soon(self, action: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
        """Queue one turn of longer work. Other events may come first, but no later chore does."""
        self.chores.append(partial(action, *args, **kwargs))

    def warn(self, topic: str, text: str) -> None:
        self._log.warn(self.now, topic, text)
