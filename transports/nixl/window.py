"""A window: a second mapping of the pool, which can be taken away from those who write to it.

Destroying the receiver's agent does not stop every write. On one host UCX writes with
`process_vm_writev` (CMA), which needs nothing from the receiver. Over TCP a stale writer may dial
a port that a later agent has been given, and that agent stores the bytes at whatever address the
writer names. Taking away the addresses stops both.

A fenced window's addresses are reused only once every server that wrote there has said that its
writes have ended, so a server that dies in mid-write costs one for good. That is address space
alone, since a `Sweeper` gives back the pages. `kvpeer_windows_left` counts down to the bounds
below. At 0 the node logs a warning, and runs without a window until some are given back.
"""

import ctypes
import functools
import mmap
import os
import re
import secrets
import threading
from pathlib import Path

from transports import forks
from transports.pages import PROT_NONE, SCRATCH, blank, libc, spare_bytes

_MREMAP_TO = 1 | 2  # MREMAP_MAYMOVE | MREMAP_FIXED
_MREMAP_DONTUNMAP = 4
_MADV_POPULATE_READ, _MADV_POPULATE_WRITE = 22, 23
# A pool's pages are made once it has been open this long, which spares a short-lived command.
_POPULATE_AFTER_S = 1.0
_POPULATE_STEP_BYTES = 4 << 20  # Making pages takes far longer than mapping them.
# Mapping or unmapping pages stalls every thread that maps memory. This much takes a millisecond.
_STEP_BYTES = 32 << 20
# Between addresses that are aligned to this, Linux moves page tables a GiB at a time.
_ALIGNMENT = 1 << 30

# A writer may wake at any time, so the addresses of a covered window are kept until it is known
# to have none. These bounds are half of a process's address space and a sixteenth of its mappings.
MAX_RESERVED_BYTES = 64 << 40
MAX_WINDOWS = 4096
SWEEP_INTERVAL_S = 5.0
_windows: list["Window"] = []  # Every one whose addresses this process holds.
_addresses_lock = forks.lock_per_process()  # A sweep must not reach addresses that were given back.
_ALREADY_SET = threading.Event()
_ALREADY_SET.set()


class NoWindow(Exception):
    """The pool cannot be mapped again. The message says why."""


def windows_left(size: int) -> int:
    unreserved = MAX_RESERVED_BYTES - sum(_aligned(window._size) for window in list(_windows))
    return max(0, min(MAX_WINDOWS - len(_windows), unreserved // _aligned(size)))


def _shared_pieces(start: int, size: int) -> list[tuple[int, int]]:
    """The mappings that make up a range, in whole pages. vLLM builds a large pool from several."""
    start, end = start - start % mmap.PAGESIZE, start + size
    pieces: list[tuple[int, int]] = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        bounds, access, _ = line.split(maxsplit=2)
        low, high = (int(bound, 16) for bound in bounds.split(b"-"))
        at = pieces[-1][1] if pieces else start
        if low <= at < min(high, end) and access.endswith(b"s"):
            pieces.append((at, min(high, end)))
    if not pieces or pieces[-1][1] < end:
        raise NoWindow("the pool cannot be mapped twice: it is not a shared mapping")
    return pieces


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


@functools.cache
def _lowest_address(pid: int) -> int:
    """Far from the heap and the libraries. A forked child's windows must not be where its parent's
    next will be, since it may be given a TCP port that a stale writer to the parent still dials.
    """
    return (1024 + secrets.randbelow(16384)) * _ALIGNMENT


def _vacant_address(size: int) -> int:
    at = _lowest_address(os.getpid())
    for start, length in sorted((window._start, window._size) for window in list(_windows)):
        if start < at + size:
            at = max(at, _aligned(start + length))
    return at


def _advise(start: int, size: int, advice: int) -> bool:
    # UCX hooks calls on memory, and holds a lock in them that a child's first agent would need.
    with forks.held_off():
        return not libc.madvise(start, size, advice)


def _cannot_map() -> NoWindow:
    return NoWindow(f"the pool cannot be mapped twice: {os.strerror(ctypes.get_errno())}")


class Window:
    def __init__(
        self,
        pool_addr: int,
        pool_len: int,
        before: "Window | None" = None,
        touch_pool: bool = False,
    ) -> None:
        """It takes the page tables of the window `before`, which is about to be covered.

        That one still works, but has nothing left to unmap, which would take 37 ms a GiB.
        """
        offset = pool_addr % mmap.PAGESIZE
        self._size, self._touches_pool = offset + pool_len, touch_pool
        if not windows_left(self._size):
            raise NoWindow("fences have used up the address space set aside for windows")
        self._pieces: list[tuple[int, int]]
        self._pieces = before._pieces if before else _shared_pieces(pool_addr, pool_len)
        self._closing, self._covered, self._is_bare = threading.Event(), False, False
        if before and before._closing.is_set():
            before = None  # Its cover failed part of the way, so it is not all the pool's.
        if before:
            before._stop_prefaulting()
        with _addresses_lock(), forks.held_off():
            self._map(before)
            forks.blank_in_children(self, self._start, self._size)
            _windows.append(self)
        self.base_addr = self._start + offset
        self._prefaulter: threading.Thread | None = threading.Thread(
            target=self._prefault, name="kvpeer-prefault", daemon=True
        )
        self._prefaulter.start()

    def cover(self) -> None:
        """Replace the window with private scratch pages, where late writes do no harm."""
        self._stop_prefaulting()
        step = self._size if self._is_bare else _STEP_BYTES
        for offset in range(0, self._size, step):
            start, size = self._start + offset, min(step, self._size - offset)
            _advise(start, size, mmap.MADV_DONTNEED)  # Unlike mmap, it lets page faults go on.
            with forks.held_off():
                blank(start, size)
        self._covered = True

    def release(self) -> None:
        """Give back the addresses of a covered window that nobody will write to."""
        with _addresses_lock(), forks.held_off():
            self._covered = False
            _windows.remove(self)
            forks.forget(self)
            libc.munmap(self._start, self._size)

    def _map(self, before: "Window | None") -> None:
        hint = _vacant_address(self._size)
        self._start: int = libc.mmap(hint, self._size, PROT_NONE, SCRATCH, -1, 0)
        if self._start == -1:
            raise _cannot_map()
        moved = 0
        for at, end in self._pieces:
            offset, size = at - self._pieces[0][0], end - at
            to = self._start + offset
            # Linux before 5.13 cannot move them, nor can any for huge pages.
            flags = _MREMAP_TO | _MREMAP_DONTUNMAP
            if before and libc.mremap(before._start + offset, size, size, flags, to) != -1:
                moved += 1
            elif libc.mremap(at, 0, size, _MREMAP_TO, to) == -1:  # From size 0: the same pages.
                error = _cannot_map()
                libc.munmap(self._start, offset)  # The failed piece's may no longer be ours.
                raise error
        if before:
            before._is_bare = moved == len(self._pieces)

    def _stop_prefaulting(self) -> None:
        if self._prefaulter:
            self._closing.set()
            self._prefaulter.join()
            # A covered window may be kept for good, and these two are most of its size.
            self._closing, self._prefaulter = _ALREADY_SET, None

    def drop_scratch(self) -> None:
        with _addresses_lock():
            if self._covered:
                _advise(self._start, self._size, mmap.MADV_DONTNEED)

    def _prefault(self) -> None:
        """Map the pages that the pool already has, or the first writes are a third slower."""
        present = 0
        for offset in range(0, self._size, _STEP_BYTES):
            start, size = self._start + offset, min(_STEP_BYTES, self._size - offset)
            resident = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
            if self._closing.is_set() or libc.mincore(start, size, resident):
                return
            for run in re.finditer(rb"\x01+", resident.raw):
                first, end = (page * mmap.PAGESIZE for page in run.span())
                if not self._map_pages(start + first, end - first, _MADV_POPULATE_READ):
                    return
                present += end - first
        if (
            self._touches_pool
            and present < self._size
            and not self._closing.wait(_POPULATE_AFTER_S)
        ):
            self._populate(self._size - present)

    def _populate(self, lacking: int) -> None:
        """Make the rest, or a first load would take six times as long. It changes no byte."""
        pool_at = self._pieces[0][0]
        for offset in range(0, self._size, _POPULATE_STEP_BYTES):
            size = min(_POPULATE_STEP_BYTES, self._size - offset)
            # A pool that does not fit is left to fill as it is used, which it may never be.
            if offset % _ALIGNMENT == 0 and spare_bytes() < min(lacking, self._size - offset):
                return
            for start in (pool_at, self._start):
                if not self._map_pages(start + offset, size, _MADV_POPULATE_WRITE):
                    return

    def _map_pages(self, start: int, size: int, advice: int) -> bool:
        """Linux before 5.14 lacks this advice, which costs only speed."""
        return not self._closing.is_set() and _advise(start, size, advice)


class Sweeper(threading.Thread):
    """Gives back the pages that late writes leave in covered windows."""

    def __init__(self) -> None:
        super().__init__(name="kvpeer-sweeper", daemon=True)
        self._stopping = threading.Event()

    def run(self) -> None:
        stopping = False
        while not stopping:
            stopping = self._stopping.wait(SWEEP_INTERVAL_S)
            for window in list(_windows):
                window.drop_scratch()

    def stop(self) -> None:
        self._stopping.set()
        self.join()
