"""A forked child inherits a node's memory and descriptors, but none of its threads.

So that it cannot disturb the parent, a child gives up what it inherited before it runs a line of
its own. Shared memory becomes private and blank. Sockets, pipes and epoll sets become /dev/null,
which keeps their numbers from being reused under the code that remembers them. Their owners are
never finalized, since a native destructor would wait for threads that the child does not have.

An inherited link or transport raises when it is used, closing it does nothing, and a new one works.
A fork made by C code runs none of these hooks, and keeps its copies until it calls `exec`. If one
of the program's own threads is inside `mmap` during a fork, the child may inherit a lock of UCX's,
and hang when it makes a node.
"""

import contextlib
import ctypes
import mmap
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from weakref import WeakKeyDictionary

from transports.descriptors import EPOLL, is_channel, open_descriptors, watched_by
from transports.pages import address_of, blank

# A fork waits only this long for `held_off` work, which may be what a signal handler interrupted.
_LONGEST_WAIT_S = 5.0

_pid = os.getpid()  # Every call on a tier checks it, so it is not asked of the kernel each time.
inherited: list[object] = []  # The owners that were open when an ancestor forked.
_owners: WeakKeyDictionary[object, Mapping[int, str]] = WeakKeyDictionary()
_ranges: WeakKeyDictionary[object, tuple[int, int]] = WeakKeyDictionary()
_locked_files: WeakKeyDictionary[object, int] = WeakKeyDictionary()
_channels_at_fork: set[str] = set()
_gate = threading.RLock()  # Held during a fork.
_holders: list[threading.Event] = []


class OwningProcess:
    """The process that made something."""

    def __init__(self) -> None:
        self._pid = _pid

    @property
    def is_current(self) -> bool:
        return self._pid == _pid

    def require_current(self) -> None:
        if self._pid != _pid:
            raise RuntimeError(
                f"this tier belongs to process {self._pid}, and a forked child cannot use it: "
                "make a new Tier or PromptCache in the child, after the fork"
            )


def lock_per_process() -> Callable[[], threading.Lock]:
    """A child gets a new lock, since a thread that it lacks may hold the parent's."""
    locks: dict[int, threading.Lock] = {}
    return lambda: locks.setdefault(os.getpid(), threading.Lock())


def make_private_in_children(buffer: mmap.mmap) -> None:
    """In a forked child this mapping, anonymous or of a file, is zeros of the child's own."""
    blank_in_children(buffer, address_of(memoryview(buffer)), len(buffer))


def blank_in_children(owner: object, start: int, size: int) -> None:
    _ranges[owner] = (start, size)


def keep_from_children(owner: object, descriptors: Mapping[int, str]) -> None:
    """Children give up these, each epoll set that watches one, and all that those sets watch.

    That reaches the connections that a library has since made or accepted by itself. Call this
    and `forget` with forks `held_off`.
    """
    _owners[owner] = descriptors


def keep_lock_from_children(owner: object, fd: int) -> None:
    """A child's copy would hold the file's `flock` after this process has died."""
    _locked_files[owner] = fd


def forget(owner: object) -> None:
    """It has closed its descriptors, or unmapped its range."""
    _owners.pop(owner, None)
    _ranges.pop(owner, None)
    _locked_files.pop(owner, None)


@contextlib.contextmanager
def held_off() -> Iterator[None]:
    """Forks wait for this work, which a child must not inherit half done, or with a lock held."""
    done = threading.Event()
    with _gate:
        _holders.append(done)
    try:
        yield
    finally:
        _holders.remove(done)
        done.set()


def _owned() -> tuple[set[int], set[str]]:
    """The owners' epoll sets, and the names of their sockets and pipes."""
    known = [item for descriptors in list(_owners.values()) for item in descriptors.items()]
    own = {name for _, name in known if is_channel(name)}
    epolls, channels = set(), set(own)
    for fd, name in open_descriptors().items() if known else ():
        watched = watched_by(fd).values() if name == EPOLL else None
        if watched is not None and ((fd, name) in known or not own.isdisjoint(watched)):
            epolls.add(fd)
            channels.update(filter(is_channel, watched))
    return epolls, channels


def _before_fork() -> None:
    _gate.acquire()
    for done in list(_holders):
        done.wait(_LONGEST_WAIT_S)
    # The child looks too, but by then the parent may have taken a socket out of their shared set.
    _channels_at_fork.clear()
    _channels_at_fork.update(_owned()[1])


def _in_child() -> None:
    global _gate, _pid
    _gate, _pid = threading.RLock(), os.getpid()
    _holders.clear()
    for owner in _owners:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))  # It outlives even the interpreter.
        inherited.append(owner)
    for owner, (start, size) in _ranges.items():
        if not getattr(owner, "closed", False):
            blank(start, size)
    _ranges.clear()
    while _locked_files:
        os.close(_locked_files.popitem()[1])
    if _owners:
        epolls, channels = _owned()
        _owners.clear()
        _give_up(epolls, channels | _channels_at_fork)


def _give_up(epolls: set[int], channels: set[str]) -> None:
    ours = [fd for fd, name in open_descriptors().items() if fd in epolls or name in channels]
    if ours:
        os.close(ours[0])  # The process may have no descriptor to spare.
        nothing = os.open(os.devnull, os.O_RDWR)
        for fd in set(ours) - {nothing}:
            os.dup2(nothing, fd, inheritable=False)
        if nothing not in ours:
            os.close(nothing)


os.register_at_fork(
    before=_before_fork, after_in_parent=lambda: _gate.release(), after_in_child=_in_child
)
