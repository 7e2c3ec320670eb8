"""A window: a second mapping of the pool, which can be taken away from those who write to it.

On one host UCX writes with `process_vm_writev` (CMA). That needs nothing from the receiver, so
destroying the receiver's agent does not stop it. Taking away the addresses does.
"""

import ctypes
import errno
import mmap
import os
import re
import threading

_PROT_NONE = 0
_MAP_FIXED = 0x10
_MREMAP_MAYMOVE = 1
_MADV_POPULATE_READ = 22
_PREFAULT_STEP_BYTES = 32 << 20

# A writer may wake at any time, so the addresses of a covered window are never used again.
# These bounds are an eighth of a process's address space and a sixteenth of its mappings.
MAX_RESERVED_BYTES = 16 << 40
MAX_WINDOWS = 4096
_window_sizes: list[int] = []  # Of every window that this process has opened.

_libc = ctypes.CDLL(None, use_errno=True)
_address, _size, _int = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_libc.mmap.argtypes = [_address, _size, _int, _int, _int, ctypes.c_long]
_libc.mremap.argtypes = [_address, _size, _size, _int, _address]
_libc.madvise.argtypes = [_address, _size, _int]
_libc.mincore.argtypes = [_address, _size, ctypes.c_char_p]
_libc.mmap.restype = _libc.mremap.restype = ctypes.c_ssize_t


class NoWindow(Exception):
    """The pool cannot be mapped again. The message says why."""


def address_of(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


class Window:
    def __init__(self, pool_addr: int, pool_len: int) -> None:
        offset = pool_addr % mmap.PAGESIZE
        self._size = offset + pool_len
        if len(_window_sizes) >= MAX_WINDOWS or (
            sum(_window_sizes) + self._size > MAX_RESERVED_BYTES
        ):
            raise NoWindow("fences have used up the address space set aside for windows")
        # With an old size of 0, mremap maps the same pages again, if they are shared.
        self._start: int = _libc.mremap(pool_addr - offset, 0, self._size, _MREMAP_MAYMOVE, None)
        if self._start == -1:
            code = ctypes.get_errno()
            cause = "it is not a shared mapping" if code == errno.EINVAL else os.strerror(code)
            raise NoWindow(f"the pool cannot be mapped twice: {cause}")
        _window_sizes.append(self._size)
        self.base_addr = self._start + offset
        self._covered = False
        self._prefaulter = threading.Thread(
            target=self._prefault, name="kvpeer-prefault", daemon=True
        )
        self._prefaulter.start()

    def cover(self) -> None:
        """Replace the window with addresses that cannot be written and that hold no memory.

        A late CMA write then fails as if this process had died. Destroy the window's agent first:
        it stores what arrives over TCP itself, and would crash.
        """
        self._covered = True
        self._prefaulter.join()
        flags = _MAP_FIXED | mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        if _libc.mmap(self._start, self._size, _PROT_NONE, flags, -1, 0) == -1:
            code = ctypes.get_errno()
            raise OSError(code, f"cannot cover the window: {os.strerror(code)}")

    def _prefault(self) -> None:
        """Map the pages that the pool already has, or the first writes are a third slower."""
        for offset in range(0, self._size, _PREFAULT_STEP_BYTES):
            start, size = self._start + offset, min(_PREFAULT_STEP_BYTES, self._size - offset)
            resident = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
            if self._covered or _libc.mincore(start, size, resident):
                return
            for run in re.finditer(rb"\x01+", resident.raw):
                first, end = (page * mmap.PAGESIZE for page in run.span())
                if self._covered or _libc.madvise(start + first, end - first, _MADV_POPULATE_READ):
                    return  # Linux before 5.14 lacks this advice, which costs only speed.
