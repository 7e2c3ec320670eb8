"""What UCX does behind NIXL's back: the descriptors that it opens, and its one *async thread*.

That thread accepts connections for every agent in the process, from one epoll set. UCX starts it
with the first agent and stops it with the last. A forked child still counts its parent's agents,
so there UCX never starts another, and a Python thread stands in for it, from the child's first node
on. That one does not serve UCX's timers, which RDMA may need. So a child that needs RDMA, or that
uses NIXL itself, should be spawned and not forked.
"""

import contextlib
import ctypes
import functools
import os
import re
import select
import threading
from collections.abc import Iterator
from pathlib import Path

from transports import forks
from transports.descriptors import EPOLL, is_channel, name_of, open_descriptors, watched_by

# UCX's numbers for the events, from ucs/sys/event_set.h.
_EVENTS = {select.EPOLLIN: 1, select.EPOLLOUT: 2, select.EPOLLERR: 4}
_LIBUCS = re.compile(rb" (/.*/libucs(?:-[0-9a-f]+)?\.so[.0-9]*)$", re.MULTILINE)

# Two agents that opened at once could not tell whose descriptors were whose.
_one_at_a_time = forks.lock_per_process()


class AgentDescriptors:
    """The descriptors of one agent."""

    def __init__(self) -> None:
        self._async_epoll: int | None = None
        self._listeners: dict[int, str] = {}
        self.has_rdma = False  # UCX keeps open only the devices that it will use.

    @property
    def is_deaf(self) -> bool:
        """UCX closes a listener for good if it cannot accept, as when descriptors have run out."""
        return bool(self._lost_listeners())

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Around the making of the agent's back ends."""
        with _one_at_a_time():
            for parent in forks.inherited:
                if isinstance(parent, AgentDescriptors) and parent._async_epoll is not None:
                    _stand_in(os.getpid(), parent._async_epoll)
            before = open_descriptors()
            yield
            opened = open_descriptors()
            after = _native(opened)
        self.has_rdma = any("/uverbs" in name for _, name in opened.items() - before.items())
        new = dict(after.items() - before.items())
        for epoll in (fd for fd, name in after.items() if name == EPOLL):
            watched = watched_by(epoll)
            is_shared = epoll not in new or any(n.startswith("pipe:") for n in watched.values())
            if is_shared and watched.items() & new.items():
                self._async_epoll = epoll
                self._listeners = {
                    fd: name for fd, name in watched.items() & new.items() if "socket" in name
                }
                new[epoll] = EPOLL
                _libucs()  # Finding it takes a descriptor, and later there may be none.
        forks.keep_from_children(self, new)

    @contextlib.contextmanager
    def erasing(self) -> Iterator[None]:
        """Around the agent's destruction."""
        with _one_at_a_time():
            # UCX keeps a lost listener's handler, and would refuse that number to a later agent.
            for fd in self._lost_listeners():
                _libucs().ucs_async_remove_handler(fd, 1)
            self._listeners = {}
            yield
        forks.forget(self)

    def _lost_listeners(self) -> list[int]:
        return [fd for fd, name in self._listeners.items() if name_of(fd) != name]


def _native(descriptors: dict[int, str]) -> dict[int, str]:
    """UCX's would survive an exec, unlike those of Python, libzmq and most other libraries."""
    found = {}
    for fd, name in descriptors.items():
        with contextlib.suppress(OSError):
            if (name == EPOLL or is_channel(name)) and os.get_inheritable(fd):
                found[fd] = name
    return found


@functools.cache
def _libucs() -> ctypes.CDLL:
    return ctypes.CDLL(os.fsdecode(_LIBUCS.findall(Path("/proc/self/maps").read_bytes())[0]))


@functools.cache
def _stand_in(pid: int, number: int) -> None:
    """Give UCX an empty epoll set under the number that it knows, and serve it. Once a process."""
    ucs = _libucs()
    ucs.ucs_async_global_init()  # Forgets the parent's handlers, and a lock that it may have held.
    events = select.epoll()
    os.dup2(events.fileno(), number)

    def serve() -> None:
        while True:
            for fd, mask in events.poll():
                which = sum(theirs for ours, theirs in _EVENTS.items() if mask & ours)
                ucs.ucs_async_dispatch_handlers(
                    ctypes.byref(ctypes.c_int(fd)), ctypes.c_size_t(1), which
                )

    threading.Thread(target=serve, name="kvpeer-ucx", daemon=True).start()
