"""What the kernel knows of a TCP socket: its two ends, its traffic, and which user owns it.

Strangers can make a node ask at will, so each call keeps the GIL, which a busy engine would take
5 ms to give back.
"""

import ctypes
import functools
import os
import socket
import struct
import time
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from pathlib import Path

from transports.address import IP, Address

End = tuple[IP, int]

_libc = ctypes.PyDLL(None, use_errno=True)
_libc.send.argtypes = _libc.recv.argtypes = [
    ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t, ctypes.c_int,
]  # fmt: skip

# From sock_diag(7): a request for the one socket that has these two ends, and its answer.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY = 4, 20
_REQUEST = struct.Struct("=IHH8x BB2xi 2s2s16s16s4xq")
_ANSWER = struct.Struct("=4xH10x 4x 2x2s44x 12xII")
_TRAFFIC = struct.Struct("=120xQQ")  # Of `struct tcp_info`.
# Its state, the bytes acknowledged, and the packets delivered, even those after a lost one.
_DELIVERY = struct.Struct("=B119xQ64xI")
_SYN_SENT = 2
_SYN_REPEATED_S = 1.0  # TCP repeats a lost SYN after this long. Until then, a dial is moving.
MOVING_INTERVAL_S = 0.05
_BACKLOG = 1024


class Progress:
    """Whether bytes are reaching one host, by the kernel's counts. A write tells only its end."""

    def __init__(self) -> None:
        self._made_at = self._read_at = time.monotonic()
        self._counts: list[tuple[int, ...]] = []

    def is_moving(self, fds: Iterable[int]) -> bool:
        """It reads them at most once in an interval, and says no in between."""
        now = time.monotonic()
        if now < self._read_at + MOVING_INTERVAL_S:
            return False
        before, self._read_at = self._counts, now
        self._counts = counts = [info for fd in fds if (info := _tcp_info(fd, _DELIVERY))]
        is_dialling = any(state == _SYN_SENT for state, _, _ in counts)
        has_moved = bool(before and counts) and before != counts
        return has_moved or (is_dialling and now < self._made_at + _SYN_REPEATED_S)


def open_listener(listen: Address, ip: IP) -> socket.socket:
    family = socket.AF_INET6 if ip.version == 6 else socket.AF_INET
    both = ip.version == 6 and socket.has_dualstack_ipv6()
    try:
        return socket.create_server(
            (str(ip), listen.port), family=family, backlog=_BACKLOG, dualstack_ipv6=both
        )
    except OSError as error:
        code = error.errno or 0
        raise OSError(code, f"cannot listen on {listen}: {os.strerror(code)}") from None


def ends_of(fd: int) -> tuple[End, End] | None:
    """This end and the other, unless `fd` is not a connected IP socket."""
    ends = []
    for read in (_libc.getsockname, _libc.getpeername):
        name = ctypes.create_string_buffer(128)
        if read(fd, name, ctypes.byref(ctypes.c_uint(len(name)))):
            return None
        raw = name.raw
        packed = {socket.AF_INET: raw[4:8], socket.AF_INET6: raw[8:24]}
        if (ip := packed.get(struct.unpack_from("=H", raw)[0])) is None:
            return None
        ends.append((_unpack(ip), int.from_bytes(raw[2:4])))
    return ends[0], ends[1]


def traffic_of(fd: int) -> tuple[int, ...] | None:
    """The bytes that it has delivered, and those that it has received, if the kernel tells."""
    return _tcp_info(fd, _TRAFFIC)


def _tcp_info(fd: int, fields: struct.Struct) -> tuple[int, ...] | None:
    info, size = ctypes.create_string_buffer(fields.size), ctypes.c_uint(fields.size)
    failed = _libc.getsockopt(fd, socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(size))
    return None if failed or size.value < fields.size else fields.unpack(info.raw)


def shut_down(fd: int, ends: tuple[End, End], spare: int, resting: int) -> None:
    """End a connection that another thread owns, unless its descriptor has been reused.

    The check is made on a copy in `spare`, which needs no free descriptor. That is then made a copy
    of `resting` again.
    """
    if ends_of(fd) == ends and _libc.dup3(fd, spare, os.O_CLOEXEC) >= 0:
        if ends_of(spare) == ends:
            _libc.shutdown(spare, socket.SHUT_RDWR)
        _libc.dup3(resting, spare, os.O_CLOEXEC)


def owner_of(end: End, connected_to: End | None = None) -> int | None:
    """The user whose socket has that end: a connection's, or else the listener there.

    None if no process on this host has it open. Raises `OSError` if descriptors have run out.
    """
    other = connected_to or (type(end[0])(0), 0)
    return (_ask_netlink if _netlink_works() else _read_proc)(end, other)


@functools.cache
def _netlink_works() -> bool:
    """Sandboxes and small kernels lack it."""
    with socket.create_server(("127.0.0.1", 0)) as listener, suppress(OSError):
        here = (ip_address("127.0.0.1"), listener.getsockname()[1])
        return _ask_netlink(here, (ip_address(0), 0)) is not None
    return False


def _ask_netlink(end: End, other: End) -> int | None:
    fd = _libc.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_CLOEXEC, _NETLINK_SOCK_DIAG)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    family = socket.AF_INET6 if end[0].version == 6 else socket.AF_INET
    request = _REQUEST.pack(
        _REQUEST.size, _SOCK_DIAG_BY_FAMILY, 1, family, socket.IPPROTO_TCP, -1,
        end[1].to_bytes(2), other[1].to_bytes(2), end[0].packed, other[0].packed, -1,
    )  # fmt: skip
    answer = ctypes.create_string_buffer(1024)
    _libc.send(fd, request, len(request), 0)  # The kernel answers within this call.
    _libc.recv(fd, answer, len(answer), socket.MSG_DONTWAIT)
    _libc.close(fd)
    kind, other_port, user, inode = _ANSWER.unpack_from(answer.raw)
    # A socket that has been closed has no inode, and is shown as root's.
    is_it = kind == _SOCK_DIAG_BY_FAMILY and int.from_bytes(other_port) == other[1] and inode
    return user if is_it else None


def _read_proc(end: End, other: End) -> int | None:
    owners = {}
    for table in Path("/proc/net").glob("tcp*"):
        for row in map(str.split, table.read_text().splitlines()[1:]):
            (ip, port), theirs = _parse_end(row[1]), _parse_end(row[2])
            is_listener = not theirs[1] and not other[1] and (ip == end[0] or ip.is_unspecified)
            if (
                port == end[1]
                and row[9] != "0"
                and (is_listener or (ip, theirs) == (end[0], other))
            ):
                owners[not ip.is_unspecified, ip.version == end[0].version] = int(row[7])
    return owners[max(owners)] if owners else None  # The closest match gets the connections.


def _parse_end(text: str) -> End:
    ip, port = text.split(":")
    words = (struct.pack("=I", int(ip[at : at + 8], 16)) for at in range(0, len(ip), 8))
    return _unpack(b"".join(words)), int(port, 16)


def _unpack(packed: bytes) -> IP:
    ip = ip_address(packed)
    return (isinstance(ip, IPv6Address) and ip.ipv4_mapped) or ip
