"""Why a load ended. Results, logs, metrics, the command and the wire all use these words."""

from enum import StrEnum
from typing import NamedTuple


class Reason(StrEnum):
    COMPLETE = "complete"  # Every block is here.
    MISS = "miss"  # No peer holds the next block.
    CANCELLED = "cancelled"  # The caller gave up, or its tier was cleared or closed.
    ABORTED = "aborted"  # The producer gave up on the hand-off.
    TIMEOUT = "timeout"  # The whole load ran out of time.
    STALLED = "stalled"  # The peer went silent, or its writes stopped arriving.
    PEER_DOWN = "peer_down"  # The peer failed a moment ago, so it was not waited for again.
    UNREACHABLE = "unreachable"  # The connection was refused or broke.
    INCOMPATIBLE = "incompatible"  # The two nodes' blocks are not interchangeable.
    DENIED = "denied"  # One of the two nodes does not admit the other.
    OVERLOADED = "overloaded"  # A queue on one side is full.
    TRANSFER_FAILED = "transfer_failed"  # The data plane reported an error.
    CORRUPT = "corrupt"  # A block did not match its checksum.
    NO_SPACE = "no_space"  # Every slot of the pool is in use.
    TOO_LARGE = "too_large"  # The request can never fit the pool or the length limit.
    TOO_SLOW = "too_slow"  # Recomputing is predicted to be faster.


class Cause(NamedTuple):
    """A reason, and the words that tell a person more."""

    reason: Reason
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}"


COMPLETE, MISS, CANCELLED = Cause(Reason.COMPLETE), Cause(Reason.MISS), Cause(Reason.CANCELLED)
