"""Ask a peer to describe itself, without opening a session."""

import time
from dataclasses import dataclass

import msgspec

from p2p.core.layout import NO_MODEL, Layout
from p2p.core.messages import VERSION, Connect, Described, Hello, WireError, decode, encode
from p2p.core.reasons import Reason
from p2p.core.settings import Settings
from p2p.core.status import Status
from p2p.parts import open_link
from transports import ControlLink, Loss, Lost
from transports.address import Address


class PeerError(Exception):
    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True)
class PeerInfo:
    address: str  # What it calls itself. A stock peer can be dialled by no other name.
    layout: Layout  # Of its latest engine's model.
    is_stock: bool
    status: Status | None = None  # A stock peer has none.

    @property
    def layouts(self) -> list[Layout]:
        """Of every model that it holds."""
        stated = [] if self.layout == NO_MODEL else [self.layout]
        return [model.layout for model in self.status.models] if self.status else stated


def inquire(peer: str, settings: Settings | None = None) -> PeerInfo:
    """Waits up to `peer_timeout_s`. The peer dials back, so `listen` must be reachable from it."""
    settings = settings or Settings()
    Address.parse(peer)
    link = open_link(settings, is_command=True)
    try:
        # A stock peer answers with its own `connect` before it finds fault with this one.
        hello = Hello(VERSION, incarnation=0, token=0, stall_timeout_s=0, inquiry=True)
        link.send(peer, encode(Connect(link.address, b"", 0, 1, 1, "inquiry", kvpeer=hello)))
        return _await_answer(link, peer, settings.peer_timeout_s)
    finally:
        link.close()


def _await_answer(link: ControlLink, peer: str, timeout_s: float) -> PeerInfo:
    give_up_at = time.monotonic() + timeout_s
    connect: Connect | None = None
    while (left_s := give_up_at - time.monotonic()) > 0:
        link.wait(left_s)
        for event in link.receive():
            if isinstance(event, Lost):
                reason = Reason.DENIED if event.loss is Loss.DENIED else Reason.UNREACHABLE
                raise PeerError(reason, f"cannot reach {peer}: {event.detail}")
            try:
                message = decode(event.frame)
                if isinstance(message, Described) and connect:
                    status = msgspec.json.decode(message.status, type=Status)
                    return PeerInfo(connect.peer_id, connect.layout, False, status)
            except (WireError, msgspec.DecodeError, UnicodeDecodeError) as error:
                raise PeerError(Reason.INCOMPATIBLE, f"{peer} sent a bad answer: {error}") from None
            if isinstance(message, Connect):
                connect = message
                if connect.kvpeer is None:
                    return PeerInfo(event.sender, connect.layout, is_stock=True)
    raise PeerError(
        Reason.STALLED,
        f"{peer} did not answer in {timeout_s:g} s: it is frozen, is not a KV peer, "
        f"or cannot dial back to {link.address}",
    )
