"""Sending and receiving without waiting, and without giving up the GIL.

pyzmq releases the GIL around every frame, even one that cannot block. Beside a thread that runs
busy Python, getting it back takes 5 ms. So frames go straight to pyzmq's own copy of libzmq
through `ctypes.PyDLL`, which keeps the GIL.
"""

import ctypes
import errno
import inspect
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from typing import TypeAlias

import zmq
import zmq.backend

Socket: TypeAlias = "zmq.Socket[bytes]"

_DONTWAIT = int(zmq.DONTWAIT)
_SNDMORE = int(zmq.SNDMORE)
_POLLIN = int(zmq.POLLIN)
# libzmq sets the second before it reads what the peer says of itself, and never replaces it.
_SENDER = (b"Identity", b"Peer-Address")
_Message = ctypes.c_uint64 * 8  # zmq_msg_t: 64 opaque bytes, aligned like a pointer.
_SIGNATURES = {
    "zmq_send": (c_int, [c_void_p, c_char_p, c_size_t, c_int]),
    "zmq_msg_init": (c_int, [c_void_p]),
    "zmq_msg_recv": (c_int, [c_void_p, c_void_p, c_int]),
    "zmq_msg_data": (c_void_p, [c_void_p]),
    "zmq_msg_gets": (c_char_p, [c_void_p, c_char_p]),
    "zmq_msg_more": (c_int, [c_void_p]),
    "zmq_msg_close": (c_int, [c_void_p]),
}
_libzmq = ctypes.PyDLL(inspect.getfile(zmq.backend.Socket), use_errno=True)
for _name, (_result, _arguments) in _SIGNATURES.items():
    _function = getattr(_libzmq, _name)
    _function.restype, _function.argtypes = _result, _arguments


def has_message(socket: Socket) -> bool:
    """Also rearms the socket's descriptor, so ask this last before sleeping on it."""
    events = socket.get(zmq.EVENTS)
    assert isinstance(events, int)
    return bool(events & _POLLIN)


def try_send(socket: Socket, frame: bytes, more: bool = False) -> bool:
    """False if the socket's queue is full or its connection is gone."""
    flags = _DONTWAIT | _SNDMORE if more else _DONTWAIT
    while _libzmq.zmq_send(socket.underlying, frame, len(frame), flags) < 0:
        if ctypes.get_errno() != errno.EINTR:
            return False
    return True


def try_receive(socket: Socket, with_identity: bool = False) -> list[bytes]:
    """The parts of the next message, if there is one. Its sender's identity and IP may go first."""
    parts: list[bytes] = []
    message = _Message()
    _libzmq.zmq_msg_init(message)
    try:
        while True:
            size = _libzmq.zmq_msg_recv(message, socket.underlying, _DONTWAIT)
            if size >= 0:
                if with_identity and not parts:
                    parts += [_libzmq.zmq_msg_gets(message, name) or b"" for name in _SENDER]
                parts.append(ctypes.string_at(_libzmq.zmq_msg_data(message), size))
                if not _libzmq.zmq_msg_more(message):
                    return parts
            elif ctypes.get_errno() != errno.EINTR:
                return []
    finally:
        _libzmq.zmq_msg_close(message)
