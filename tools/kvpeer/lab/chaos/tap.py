"""A control link that records what a tier says, and can put other words in its mouth."""

from collections import deque
from typing import Any

import msgspec

from transports import ControlLink, Lost, Received

# More than any scenario asks about, and so few that a soak has them all within its warm-up.
FRAMES_KEPT = 256

Fields = dict[str, Any]


class Tap:
    def __init__(self, inner: ControlLink) -> None:
        self.overrides: dict[str, Fields] = {}  # By message type. None takes a field out.
        self.withheld_types: set[str] = set()
        self.rounds_ended_twice = 0
        self._inner = inner
        self.admission = inner.admission
        self._endings: deque[tuple[object, ...]] = deque(maxlen=FRAMES_KEPT)
        self._said: deque[tuple[str, bytes]] = deque(maxlen=FRAMES_KEPT)
        self._withheld: deque[tuple[str, bytes]] = deque()
        self._to_send: deque[tuple[str, bytes]] = deque()  # Only the tier's thread may send.

    def said(self, type: str) -> list[Fields]:
        messages = (msgspec.msgpack.decode(frame) for _, frame in self._said.copy())
        return [message for message in messages if message["type"] == type]

    def stop_withholding(self) -> None:
        self.withheld_types = set()
        while self._withheld:
            self._to_send.append(self._withheld.popleft())
        self.wake()

    def say(self, peer: str, message: Fields) -> None:
        self._to_send.append((peer, msgspec.msgpack.encode(message)))
        self.wake()

    def replay(self) -> None:
        """Say everything again, to whoever has each address now."""
        self._to_send += self._said.copy()
        self.wake()

    @property
    def address(self) -> str:
        return self._inner.address

    def send(self, peer: str, frame: bytes) -> None:
        message = msgspec.msgpack.decode(frame)
        if overrides := self.overrides.get(message["type"]):
            fields = (message | overrides).items()
            frame = msgspec.msgpack.encode({k: v for k, v in fields if v is not None})
        if message["type"] in self.withheld_types:
            self._withheld.append((peer, frame))
        else:
            self._inner.send(peer, frame)
        self._said.append((peer, frame))
        self._count_ending(message)

    def receive(self) -> list[Received | Lost]:
        while self._to_send:
            self._inner.send(*self._to_send.popleft())
        return self._inner.receive()

    def hang_up(self, peer: str) -> None:
        self._inner.hang_up(peer)

    def wait(self, timeout_s: float | None) -> None:
        self._inner.wait(timeout_s)

    def wake(self) -> None:
        self._inner.wake()

    def close(self) -> None:
        self._inner.close()

    def _count_ending(self, message: Fields) -> None:
        # An unsettled acknowledgement is also the answer to aborting a round that is over.
        is_settled_abort = message["type"] == "abort_ack" and message.get("settled", True)
        if is_settled_abort or message["type"] == "transfer_done":
            round = message["kv_request_id"], *message.get("stamp", ())[:2]
            self.rounds_ended_twice += self._endings.count(round) == 1
            self._endings.append(round)
