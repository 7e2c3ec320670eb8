"""This process's descriptors, including those that libzmq and UCX open on their own threads.

A peer takes up to 8 with default settings. Near `ulimit -n`, the sessions that have been idle
longest make way for new ones. If none is idle, the new peer's load ends as `overloaded`. In a
crowd, a load whose session makes way just as it asks may end as `unreachable`.

If the rest of the process takes what is left, the node stops dialling, then stops writing to new
clients, and goes on serving those that it has. The log and a failed write say `out of file
descriptors`. A peer that cannot be dialled back hears nothing, so its load ends as `stalled`. At
the limit itself, libzmq spins a core while peers wait to be accepted, and UCX may close the
window's listener, which the next fence replaces.

Every call here keeps the GIL. Python's own would give it up once for each descriptor, and a busy
engine takes 5 ms to give it back.
"""

import ctypes
import fcntl
import os
import re
from itertools import islice

from transports.control import OUT_OF_DESCRIPTORS

EPOLL = "anon_inode:[eventpoll]"

# A NIXL agent takes 14 on loopback, and 2 for each further interface. A process's first takes 5
# more. A peer takes 4 for the control link, and one for each sending agent of either node.
PER_AGENT = 24
_PER_LINK = 4
# What must be free for each step, so that the least urgent fails first and a fence still works.
TO_ATTACH = 4
TO_TURN_AWAY = 2 * _PER_LINK + TO_ATTACH  # It is over in a moment, and the peer then hangs up.
TO_DIAL = PER_AGENT + _PER_LINK + TO_ATTACH
KEPT_FREE = TO_DIAL + 2 * PER_AGENT  # For agents that are being replaced, and for the engine.

_SCAN_STEP = 256
_WATCHED = re.compile(rb"^tfd: *(\d+) .* ino:([0-9a-f]+)", re.MULTILINE)

_libc = ctypes.PyDLL(None)
_libc.read.argtypes = [ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t]
_libc.readlink.argtypes = [ctypes.c_char_p, ctypes.c_char_p, ctypes.c_size_t]


def room_for_peers(num_threads: int, most: int = 1) -> int:
    """How many more fit, up to `most`. At 0, an idle peer should make way for a new one.

    A peer opens its descriptors over its first loads, and closes them a second after it is hung up.
    """
    each = _PER_LINK + 2 * num_threads
    return max(0, (_free(KEPT_FREE + most * each) - KEPT_FREE) // each)


def shortage(needed: int) -> str | None:
    """Says so if fewer than `needed` descriptors are free."""
    if (free := _free(needed)) >= needed:
        return None
    return (
        f"this process is {OUT_OF_DESCRIPTORS} ({free} of {_limit()} are free): "
        "raise `ulimit -n`, or lower max_peers"
    )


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


def _free(most: int) -> int:
    """The kernel gives out the lowest free number, so counting from the top ends soonest."""
    free = (fd for fd in reversed(range(_limit())) if _libc.fcntl(fd, fcntl.F_GETFD) < 0)
    return len(list(islice(free, most)))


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
