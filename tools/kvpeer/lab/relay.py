"""Delay and loss between two interfaces, for kernels that lack netem."""

import random
import select
import socket
import threading
import time
from collections import deque
from contextlib import suppress

_ALL_PROTOCOLS = 3
_SOL_PACKET, _PACKET_VNET_HDR, _SO_RCVBUFFORCE = 263, 15, 33
# Each frame follows a header of 10 bytes, which says what the kernel has left for a NIC to do.
_ETHER_TYPE, _ARP = slice(22, 24), b"\x08\x06"
_LARGEST_FRAME = 1 << 17
_BUFFER_BYTES = 256 << 20  # So that waiting for a core loses nothing.


class Relay:
    """It runs until its process ends."""

    def __init__(self, one: str, other: str, delay_s: float, loss: float, seed: int) -> None:
        self.packets = self.dropped = 0
        self._delay_s, self._loss, self._random = delay_s, loss, random.Random(seed)
        a, b = _tap(one), _tap(other)
        self._opposite = {a: b, b: a}
        self._in_flight: deque[tuple[float, socket.socket, bytes]] = deque()
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        in_flight = self._in_flight
        while True:
            wait_s = max(0.0, in_flight[0][0] - time.monotonic()) if in_flight else None
            for tap in select.select(list(self._opposite), [], [], wait_s)[0]:
                with suppress(OSError):  # An interface is down.
                    self._take(tap.recv(_LARGEST_FRAME), self._opposite[tap])
            while in_flight and in_flight[0][0] <= time.monotonic():
                _, tap, frame = in_flight.popleft()
                with suppress(OSError):
                    tap.send(frame)

    def _take(self, frame: bytes, way_out: socket.socket) -> None:
        if frame[_ETHER_TYPE] == _ARP:  # A nearby router would answer it.
            way_out.send(frame)
            return
        self.packets += 1
        if self._random.random() < self._loss:
            self.dropped += 1
        else:
            self._in_flight.append((time.monotonic() + self._delay_s, way_out, frame))


def _tap(interface: str) -> socket.socket:
    tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    tap.setsockopt(_SOL_PACKET, _PACKET_VNET_HDR, 1)
    tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER_BYTES)
    tap.bind((interface, _ALL_PROTOCOLS))
    return tap
