"""The data plane's contract: write blocks from this node's pool into a peer's.

A pool is one buffer, which each model sees as slots of its own block size. A write cannot be
cancelled, so the contract is about evidence: a completion says whether bytes may still be moving,
and the two fences make sure that they are not.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal, Protocol

# As all of a write's sources: a block of zeros from outside the pool, for testing a path without
# sending anyone's KV. A transport that has no such block refuses it, as any slot out of range.
BLANK = -2


@dataclass(frozen=True, slots=True)
class Endpoint:
    """What a writer needs to reach one window. Slot `i` is at `base_addr + i * block_len`.

    A window covers its whole pool, so `num_blocks` and `block_len` may be replaced with any that
    fit. The result is the same target.
    """

    metadata: bytes
    base_addr: int
    num_blocks: int
    block_len: int


@dataclass(frozen=True, slots=True)
class Reach:
    """How a node can be sent blocks. See `transports.paths`."""

    port: int  # For TCP.
    host: str = ""  # The same for processes that can copy into each other's memory.
    no_rdma: str = ""  # Why it has none, if it has none.
    probe_addr: int = 0  # Of a byte outside the pool that NIXL may write.

    def __post_init__(self) -> None:
        if not 0 <= self.port <= 65535 or len(self.host) + len(self.no_rdma) > 4096:
            raise ValueError("its port is out of range, or its text is too long")


@dataclass(frozen=True, slots=True)
class Path:
    name: Literal["tcp", "cma", "rdma"]
    why: str


@dataclass(frozen=True, slots=True)
class Ticket:
    """The node at `address` expects these blocks under `id`, from position `start` of its list."""

    address: str
    reach: Reach
    id: str
    start: int = 0
    tcp_only: bool = False
    origin: str = ""  # The IP that it called from, for when `address` is not admitted.


@dataclass(frozen=True, slots=True)
class Write:
    """Copy local slot `sources[i]` to the target's slot `destinations[i]`, for every `i`.

    On both sides, a slot has `target.block_len` bytes.
    """

    id: int
    target: Endpoint
    sources: Sequence[int]
    destinations: Sequence[int]
    ticket: Ticket | None = None


class Outcome(Enum):
    DONE = auto()  # Every byte is visible at the target.
    REFUSED = auto()  # Nothing was posted, so nothing will land.
    BROKEN = auto()  # The sources are no longer read, but bytes already sent may still land.
    UNKNOWN = auto()  # Not an ending: the write is in trouble and may still be running.
    MOVING = auto()  # Not an ending: its bytes, or those queued ahead of it, are reaching the host.

    @property
    def is_ending(self) -> bool:
        return self not in (Outcome.UNKNOWN, Outcome.MOVING)


@dataclass(frozen=True, slots=True)
class Completion:
    write_id: int
    outcome: Outcome
    detail: str = ""
    path: Path | None = None  # The one that a write with a ticket took.


class DataTransport(Protocol):
    """Called from one thread, except for `fence_window`. Only that and `close` may wait.

    One that has no windows to run out of can inherit `windows_left`, `needs_new_window` and
    `reuse_window`.
    """

    @property
    def windows_left(self) -> int | None:
        """How many more fences can open a window of their own. None if there is no limit."""
        return None

    @property
    def needs_new_window(self) -> bool:
        """Whether no new peer can reach the present window, so that a fence is due."""
        return False

    def start(self, wake: Callable[[], None]) -> Endpoint:
        """Open the first window. `wake` is called, from any thread, when `poll` has news."""

    def submit(self, write: Write) -> None:
        """Start a write, attaching its target if need be.

        Every write gets exactly one ending (DONE, REFUSED or BROKEN), after at most one UNKNOWN.
        A submission that fails releases what it created and ends at once. Slots that are out of
        range, repeated destinations and lists of unequal length are REFUSED.

        If this raises after all, the caller fences the write and waits for its ending. With none
        in five seconds, it concludes that the write was never taken.
        """

    def poll(self) -> list[Completion]:
        """Take the completions so far."""

    def detach(self, target: Endpoint) -> None:
        """Forget a target once its writes have ended. A later write attaches it again."""

    def fence_writes(self, write_ids: Collection[int]) -> None:
        """Make these writes end soon, whatever their targets do. Other writes carry on."""

    def fence_window(self) -> Endpoint:
        """Open a new window. On return, no write to an earlier one can change the pool.

        It runs on another thread, while the other methods go on being called.
        """

    def reuse_window(self, endpoint: Endpoint) -> None:
        """The caller knows that nobody will write to this fenced window again."""
        return

    def close(self) -> None:
        """Fence both ways, in bounded time. Afterwards the pool is neither read nor written."""
