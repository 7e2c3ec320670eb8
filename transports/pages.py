"""The calls on memory that Python's `mmap` lacks, because they name addresses."""

import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

PROT_NONE = 0
MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
SCRATCH = _MAP_NORESERVE | mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS

# A container's limit and its use, in each version of cgroups.
_CGROUP_FILES = [
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
]
_KEPT_BYTES = 1 << 30  # For the engine, which may not have finished starting.

libc = ctypes.CDLL(None, use_errno=True)
_address, _size, _int = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
libc.mmap.argtypes = [_address, _size, _int, _int, _int, ctypes.c_long]
libc.mremap.argtypes = [_address, _size, _size, _int, _address]
libc.munmap.argtypes = [_address, _size]
libc.madvise.argtypes = [_address, _size, _int]
libc.mincore.argtypes = [_address, _size, ctypes.c_char_p]
libc.mmap.restype = libc.mremap.restype = ctypes.c_ssize_t


def address_of(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def spare_bytes() -> int:
    """How much more memory this process can take without pressing its host or its container."""
    spare = [limit - used for limit, used in _container_memory()]
    return min([psutil.virtual_memory().available, *spare]) - _KEPT_BYTES


def total_bytes() -> int:
    """The most memory that this process could ever have."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _container_memory())])


def _container_memory() -> Iterator[tuple[int, int]]:
    for names in _CGROUP_FILES:
        with suppress(OSError, ValueError):  # With no limit, the file says "max".
            limit, used = (int(Path("/sys/fs/cgroup", name).read_text()) for name in names)
            yield limit, used


def blank(start: int, size: int) -> None:
    """Replace a range with private scratch pages, where writes do no harm."""
    # Strict overcommit may refuse that much scratch, but never a range with no access.
    for access in (mmap.PROT_READ | mmap.PROT_WRITE, PROT_NONE):
        if libc.mmap(start, size, access, MAP_FIXED | SCRATCH, -1, 0) != -1:
            return
    code = ctypes.get_errno()
    raise OSError(code, f"cannot cover the pool's pages: {os.strerror(code)}")
