"""A window: a second mapping of the pool, which can be taken away from those who write to it.

Destroying the receiver's agent does not stop every write. On one host UCX writes with
`process_vm_writev` (CMA), which needs nothing from the receiver. Over TCP a stale writer may dial
a port that a later agent has been given, and that agent stores the bytes at whatever address the
writer names. Taking away the addresses stops both.
"""

import ctypes
import mmap
import os
import re
import threading
from pathlib import Path

from transports import forks
from transports.pages import PROT_NONE, SCRATCH, blank, libc

_MREMAP_MAYMOVE = 1
_MREMAP_FIXED = 2
_MADV_POPULATE_READ = 22
_PREFAULT_STEP_BYTES = 32 << 20

# A writer may wake at any time, so the addresses of a covered window are never used again.
# These bounds are an eighth of a process's address space and a sixteenth of its mappings.
MAX_RESERVED_BYTES = 16 << 40
MAX_WINDOWS = 4096
SWEEP_INTERVAL_S = 5.0
_windows: list["Window"] = []  # Every one that this process has opened.


class NoWindow(Exception):
    """The pool cannot be mapped again. The message says why."""


def _advise(start: int, size: int, advice: int) -> bool:
    # UCX hooks calls on memory, and holds a lock in them that a child's first agent would need.
    with forks.held_off():
        return not libc.madvise(start, size, advice)


def _map_again(start: int, size: int) -> int:
    pieces = _shared_pieces(start, start + size)
    window: int = libc.mmap(None, size, PROT_NONE, SCRATCH, -1, 0)
    if window == -1:
        raise NoWindow(f"the pool cannot be mapped twice: {os.strerror(ctypes.get_errno())}")
    for at, end in pieces:
        # With an old size of 0, mremap maps the same pages again.
        flags = _MREMAP_MAYMOVE | _MREMAP_FIXED
        if libc.mremap(at, 0, end - at, flags, window + at - start) == -1:
            cause = os.strerror(ctypes.get_errno())
            libc.munmap(window, at - start)  # The failed piece's addresses may no longer be ours.
            raise NoWindow(f"the pool cannot be mapped twice: {cause}")
    return window


def _shared_pieces(start: int, end: int) -> list[tuple[int, int]]:
    """The mappings that make up a range. vLLM builds a large pool from several files."""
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


class Window:
    def __init__(self, pool_addr: int, pool_len: int) -> None:
        offset = pool_addr % mmap.PAGESIZE
        self._size = offset + pool_len
        reserved = self._size + sum(window._size for window in _windows)
        if len(_windows) >= MAX_WINDOWS or reserved > MAX_RESERVED_BYTES:
            raise NoWindow("fences have used up the address space set aside for windows")
        with forks.held_off():
            self._start = _map_again(pool_addr - offset, self._size)
            forks.blank_in_children(self, self._start, self._size)
        self.base_addr = self._start + offset
        self._closing = False
        self._covered = False
        _windows.append(self)
        self._prefaulter = threading.Thread(
            target=self._prefault, name="kvpeer-prefault", daemon=True
        )
        self._prefaulter.start()

    def cover(self) -> None:
        """Replace the window with private scratch pages, where late writes do no harm."""
        self._closing = True
        self._prefaulter.join()
        with forks.held_off():
            blank(self._start, self._size)
        self._covered = True

    def drop_scratch(self) -> None:
        if self._covered:
            _advise(self._start, self._size, mmap.MADV_DONTNEED)

    def _prefault(self) -> None:
        """Map the pages that the pool already has, or the first writes are a third slower."""
        for offset in range(0, self._size, _PREFAULT_STEP_BYTES):
            start, size = self._start + offset, min(_PREFAULT_STEP_BYTES, self._size - offset)
            resident = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
            if self._closing or libc.mincore(start, size, resident):
                return
            for run in re.finditer(rb"\x01+", resident.raw):
                first, end = (page * mmap.PAGESIZE for page in run.span())
                if self._closing or not _advise(start + first, end - first, _MADV_POPULATE_READ):
                    return  # Linux before 5.14 lacks this advice, which costs only speed.


class Sweeper(threading.Thread):
    """Gives back the pages that late writes leave in covered windows."""

    def __init__(self) -> None:
        super().__init__(name="kvpeer-sweeper", daemon=True)
        self._stopping = threading.Event()

    def run(self) -> None:
        stopping = False
        while not stopping:
            stopping = self._stopping.wait(SWEEP_INTERVAL_S)
            for window in _windows:
                window.drop_scratch()

    def stop(self) -> None:
        self._stopping.set()
        self.join()
