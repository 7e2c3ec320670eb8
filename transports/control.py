"""The control plane's contract: small frames between nodes named `host:port`.

Frames to one peer arrive in order, but some may be lost when a connection breaks. A node hears
a peer under the name that the peer advertises, which need not be the name it was dialled by.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from transports.admission import Admission

MAX_FRAME_BYTES = 64 << 20
OUT_OF_DESCRIPTORS = (
    "out of file descriptors"  # In the detail of a loss that is not the peer's fault.
)


@dataclass(frozen=True, slots=True)
class Received:
    sender: str
    frame: bytes
    origin: str = field(default="", compare=False)  # The IP that it came from, if that is known.


class Loss(Enum):
    REFUSED = auto()  # Never connected: nothing listens there, or the name does not resolve.
    DROPPED = auto()  # The connection broke, or the peer stopped reading it.
    DENIED = auto()  # One of the two nodes does not admit the other.


@dataclass(frozen=True, slots=True)
class Lost:
    """The way to `peer` is gone, with whatever was queued on it. The next send dials afresh."""

    peer: str
    loss: Loss
    detail: str


class ControlLink(Protocol):
    """Called from one thread, except for `wake`. Only `wait` and `close` may wait."""

    @property
    def address(self) -> str:
        """The name that this node advertises, and that peers dial back."""

    @property
    def admission(self) -> "Admission":
        """Whom it hears and dials."""

    def send(self, peer: str, frame: bytes) -> None:
        """Queue a frame, dialling if need be. A failure comes back from `receive` as `Lost`."""

    def hang_up(self, peer: str) -> None:
        """Free the way to `peer`, after a bounded try at sending what is queued."""

    def receive(self) -> list[Received | Lost]:
        """Take a bounded batch of what has arrived."""

    def wait(self, timeout_s: float | None) -> None:
        """Sleep until `receive` has something, `wake` is called, or the time is up."""

    def wake(self) -> None:
        """End the current or next `wait`. Takes no lock, and is harmless after `close`."""

    def close(self) -> None: ...
