"""This process's descriptors, including those that libzmq and UCX open on their own threads.

Every call here keeps the GIL. Python's own would give it up once for each descriptor, and a busy
engine takes 5 ms to give it back.
"""

import ctypes
import fcntl
import os
import re

EPOLL = "anon_inode:[eventpoll]"

_SCAN_STEP = 256
_WATCHED = re.compile(rb"^tfd: *(\d+) .* ino:([0-9a-f]+)", re.MULTILINE)

_libc = ctypes.PyDLL(None)
_libc.read.argtypes = [ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t]
_libc.readlink.argtypes = [ctypes.c_char_p, ctypes.c_char_p, ctypes.c_size_t]


def name_of(fd: int) -> str:
    """Such as `socket:[1234]`, or nothing if `fd` is closed."""
    name = ctypes.create_string_buffer(64)
    _libc.readlink(b"/proc/self/fd/%d" % fd, name, len(name) - 1)
    return os.fsdecode(name.value)


def is_channel(name: str) -> bool:
    """A socket or a pipe. Unlike an epoll set's, its name tells it from every other."""
    return name.startswith(("socket:", "pipe:"))


def open_descriptors() -> dict[int, str]:
    return {fd: name_of(fd) for fd in _open_numbers()}


def watched_by(epoll: int) -> dict[int, str]:
    """The members of an epoll set that this process has open."""
    found = {}
    for number, inode in _WATCHED.findall(_read(b"/proc/self/fdinfo/%d" % epoll)):
        name = name_of(int(number))
        if name.startswith("anon_inode:") or name.endswith(f":[{int(inode, 16)}]"):
            found[int(number)] = name
    return found


def _limit() -> int:
    return os.sysconf("SC_OPEN_MAX")


def _open_numbers() -> list[int]:
    """The kernel gives out the lowest free number, so the first empty stretch ends the search."""
    found: list[int] = []
    limit = _limit()
    for start in range(0, limit, _SCAN_STEP):
        numbers = range(start, min(start + _SCAN_STEP, limit))
        here = [fd for fd in numbers if _libc.fcntl(fd, fcntl.F_GETFD) >= 0]
        if not here:
            break
        found += here
    return found


def _read(path: bytes) -> bytes:
    """Nothing, if it cannot be opened."""
    fd = _libc.open(path, os.O_RDONLY | os.O_CLOEXEC)
    text, piece = b"", ctypes.create_string_buffer(1 << 16)
    while (size := _libc.read(fd, piece, len(piece))) > 0:
        text += ctypes.string_at(piece, size)
    _libc.close(fd)
    return text
