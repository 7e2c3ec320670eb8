"""Peers that misbehave on cue, over real sockets on loopback."""

import select
import socket
import threading
from collections import deque
from contextlib import closing, contextmanager

from p2p.core.messages import VERSION, Connect, ConnectAck, Hello, Working, decode, encode
from tests.support.waiting import wait_until
from transports import Lost
from transports.admission import Admission
from transports.zmq import ZmqLink


class Tripwire:
    """A listener that only records whether anyone has dialled it."""

    def __init__(self, host="127.0.0.2"):
        self._socket = socket.create_server((host, 0))
        self.address = f"{host}:{self._socket.getsockname()[1]}"

    def was_dialled(self):
        return bool(select.select([self._socket], [], [], 0)[0])

    def close(self):
        self._socket.close()


class Rogue:
    """A kvpeer client driven by hand, so that it can ask for what a `Tier` never would."""

    def __init__(self, server, block_bytes, secret=None, **link_options):
        link_options["admission"] = Admission(secrets=[secret] if secret else [])
        self.link = ZmqLink("127.0.0.1:0", peer_timeout_s=120, **link_options)
        self._server, self._block_bytes = server, block_bytes
        self._inbox = deque()
        self._sent = 0

    def greet(self, inquiry=False, **fields):
        hello = Hello(VERSION, id(self), 1, stall_timeout_s=600, fields=fields, inquiry=inquiry)
        connect = Connect(self.link.address, b"", 0, 1 << 21, self._block_bytes, "", kvpeer=hello)
        self.link.send(self._server, encode(connect))

    def shake_hands(self):
        self.greet()
        self._their_token = self.receive().kvpeer.token
        assert isinstance(self.receive(), ConnectAck)
        self.send(ConnectAck(self.link.address))

    def send(self, message):
        self._sent += 1
        message.stamp = (1, self._their_token, self._sent)
        self.link.send(self._server, encode(message))

    def receive(self):
        """The next message or loss, leaving out signs of life."""
        wait_until(self._fill_inbox, 60)
        return self._inbox.popleft()

    def close(self):
        self.link.close()

    def _fill_inbox(self):
        events = [e if isinstance(e, Lost) else decode(e.frame) for e in self.link.receive()]
        self._inbox.extend(event for event in events if not isinstance(event, Working))
        return self._inbox


@contextmanager
def scripted_peer(answer):
    """Gives the address of a peer that replies to each message with `answer(address, message)`."""
    stop = threading.Event()

    def serve():
        while not stop.is_set():
            link.wait(None)
            for event in link.receive():
                if not isinstance(event, Lost):
                    for reply in answer(link.address, decode(event.frame)):
                        link.send(event.sender, encode(reply))

    with closing(ZmqLink("127.0.0.1:0", peer_timeout_s=120)) as link:
        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield link.address
        finally:
            stop.set()
            link.wake()
            thread.join()


def answer_as_stock(address, message):
    """The handshake of vLLM's own tier, which offers no extensions."""
    if not isinstance(message, Connect):
        return []
    return [Connect(address, b"", 0, 8, 1024, "0", "0123456789abcdef"), ConnectAck(address)]
