"""Messages over a Unix socket that keeps packets whole.

A packet is sent or not, so a sender that is interrupted, or gives up half-way through a long
message, never puts the two ends out of step: the next first packet starts afresh.
"""

import socket
from collections.abc import Iterable

from p2p.interface import MAX_KEY_BYTES, MAX_KEYS

PACKET_BYTES = 64 << 10  # Well within a socket's default buffer.
MAX_MESSAGE_BYTES = MAX_KEYS * (MAX_KEY_BYTES + 4) + PACKET_BYTES

_NO_SIGNAL = int(socket.MSG_NOSIGNAL)
_FIRST, _LAST = 1, 2
_WHOLE = bytes([_FIRST | _LAST])


def new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def packets(message: bytes) -> Iterable[bytes]:
    if len(message) < PACKET_BYTES:
        return (_WHOLE + message,)
    size, last = PACKET_BYTES - 1, len(message) - 1
    return (
        bytes([_FIRST * (start == 0) | _LAST * (start + size > last)])
        + message[start : start + size]
        for start in range(0, len(message), size)
    )


class Channel:
    """One thread at a time may send, and one receive."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._partial = bytearray()

    def send(self, message: bytes) -> None:
        for packet in packets(message):
            self.socket.send(packet, _NO_SIGNAL)

    def receive(self) -> bytes:
        while (message := self.receive_packet()) is None:
            pass
        return message

    def receive_packet(self) -> bytes | None:
        """The message that this packet ends, if any. Raises `EOFError` once the peer has gone."""
        try:
            packet = self.socket.recv(PACKET_BYTES)
        except ConnectionResetError:
            raise EOFError from None
        if packet[:1] == _WHOLE:
            return packet[1:]
        if not packet:
            raise EOFError
        if packet[0] & _FIRST:
            self._partial.clear()
        self._partial += packet[1:]
        if len(self._partial) > MAX_MESSAGE_BYTES:
            self._partial.clear()
            raise ValueError(f"a message is longer than {MAX_MESSAGE_BYTES} bytes")
        if not packet[0] & _LAST:
            return None
        message, self._partial = bytes(self._partial), bytearray()
        return message
