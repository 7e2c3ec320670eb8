"""CURVE encryption from secrets that the whole fleet shares.

A secret gives two key pairs, one to listen with and one to dial with. A node uses those of its
first secret. It accepts a dialler that has those of any, and tries each in turn on a listener.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import zmq
from zmq.utils import z85

from transports.zmq.frames import Socket

# A greeting, a WELCOME for a recorded HELLO, and an ERROR. A member is sent a longer READY.
MOST_SENT_TO_STRANGER = 64 + 170 + 16
MOST_RECEIVED_IN_HANDSHAKE = 4096


class _Pair(NamedTuple):
    public: bytes
    private: bytes


class Curve:
    def __init__(self, secrets: Sequence[bytes]) -> None:
        if not all(secrets):
            raise ValueError("the secret is empty")
        if not zmq.has("curve"):
            raise ValueError("a secret needs CURVE, and this build of libzmq lacks it")
        # A recorded handshake lets guesses be tested offline, so each guess is made costly.
        keys = [
            hashlib.scrypt(secret, salt=b"kvpeer curve 2", n=2**14, r=8, p=1, dklen=64)
            for secret in secrets
        ]
        self._listeners = [_pair(key[:32]) for key in keys]
        self._diallers = [_pair(key[32:]) for key in keys]

    def protect_listener(self, socket: Socket) -> None:
        socket.set(zmq.CURVE_SERVER, 1)
        socket.set(zmq.CURVE_SECRETKEY, self._listeners[0].private)

    def protect_dialler(self, socket: Socket, their_secret: int) -> None:
        socket.set(zmq.CURVE_SERVERKEY, self._listeners[their_secret].public)
        socket.set(zmq.CURVE_PUBLICKEY, self._diallers[0].public)
        socket.set(zmq.CURVE_SECRETKEY, self._diallers[0].private)

    def accepts(self, dialler_key: bytes) -> bool:
        return any(z85.decode(pair.public) == dialler_key for pair in self._diallers)


def _pair(key: bytes) -> _Pair:
    private = z85.encode(key)
    return _Pair(zmq.curve_public(private), private)
