"""The control link over ZMQ, on the same sockets and framing as vLLM's own tier."""

from transports.zmq.link import ZmqLink
from transports.zmq.names import local_address_towards

__all__ = ["ZmqLink", "local_address_towards"]
