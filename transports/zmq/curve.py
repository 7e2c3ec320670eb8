"""CURVE encryption from a secret that the whole fleet shares.

Every listener has the same key pair, derived from the secret. Its public half never crosses the
wire, and a dialler cannot say hello without it, so knowing it is the proof of membership.
"""

import hashlib

import zmq
from zmq.utils import z85

from transports.zmq.frames import Socket


class Curve:
    def __init__(self, secret: bytes) -> None:
        if not secret:
            raise ValueError("the secret is empty")
        if not zmq.has("curve"):
            raise ValueError("a secret needs CURVE, and this build of libzmq lacks it")
        # A recorded handshake lets guesses be tested offline, so each guess is made costly.
        key = hashlib.scrypt(secret, salt=b"kvpeer curve 1", n=2**14, r=8, p=1, dklen=32)
        self._private_key: bytes = z85.encode(key)
        self._public_key = zmq.curve_public(self._private_key)

    def protect_listener(self, socket: Socket) -> None:
        socket.set(zmq.CURVE_SERVER, 1)
        socket.set(zmq.CURVE_SECRETKEY, self._private_key)

    def protect_dialler(self, socket: Socket) -> None:
        # A dialler does send its public key, so it must not use the fleet's.
        public_key, private_key = zmq.curve_keypair()
        socket.set(zmq.CURVE_SERVERKEY, self._public_key)
        socket.set(zmq.CURVE_PUBLICKEY, public_key)
        socket.set(zmq.CURVE_SECRETKEY, private_key)
