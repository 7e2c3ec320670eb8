"""The two files that a disk has for each block size: the blocks, and a record for each.

Nothing here depends on the order in which writes reach the device. A record that is torn fails its
own check, and a block that is torn, or has been replaced, fails the sum in its record.
"""

import ctypes
import errno
import mmap
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial

from xxhash import xxh3_64_intdigest

from p2p.interface import Entry
from transports.pages import PROT_NONE, libc

RECORDS, BLOCKS = "kvpeer-records", "kvpeer-blocks"  # The size is added to each.
RECORD_BYTES = 512  # A sector, which a device writes whole.
_CHECK = struct.Struct("<Q")
# The block's sum, its last use and two lengths. Then its uses, time of computing and tenant.
_FIELDS, _FIELDS_OF_FORMAT_1 = struct.Struct("<QQHHBQQ"), struct.Struct("<QQHH")
_NO_PARENT = 0xFFFF
_RECORDS_PER_READ = 8192
_MAX_BUFFERS = 1024  # In one call of the kernel's.
_PUNCH_HOLE = 1 | 2  # FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE

_mincore = ctypes.PyDLL(None).mincore  # It keeps the GIL, which could take 5 ms to get back.

Transfer = Callable[[int, list[memoryview], int], int]


def create(folder: int, name: str) -> int:
    return os.open(name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=folder)


def is_in_place(fd: int, path: str, folder: int | None = None) -> bool:
    """Whether the path still leads to what was opened."""
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path, dir_fd=folder))
    except FileNotFoundError:
        return False


class BlockFiles:
    """Any thread may read or write, in slots that it holds."""

    def __init__(self, folder: int, block_bytes: int, is_format_1: bool = False) -> None:
        self._folder, self._block_bytes = folder, block_bytes
        records = RECORDS if is_format_1 else f"{RECORDS}-{block_bytes}"
        self._names = records, f"{BLOCKS}-{block_bytes}"
        self._fields = _FIELDS_OF_FORMAT_1 if is_format_1 else _FIELDS
        self._records = self._blocks = self._direct = -1
        self._cleanup = ExitStack()

    def open(self, num_slots: int = 0) -> None:
        """Raises `OSError`, and may then be tried again."""
        self.close()
        with ExitStack() as stack:
            fds = []
            for name in self._names:
                fds.append(fd := create(self._folder, name))
                stack.callback(os.close, fd)
            os.fsync(self._folder)
            with suppress(OSError):  # Not every file system has direct reads.
                self._open_direct(stack, num_slots)
            self._records, self._blocks = fds
            self._cleanup = stack.pop_all()

    @property
    def is_open(self) -> bool:
        return self._blocks >= 0

    def count_slots(self) -> int:
        """Those that the file reaches to. It need not be open."""
        with suppress(OSError):
            return -(-os.stat(self._names[1], dir_fd=self._folder).st_size // self._block_bytes)
        return 0

    def are_in_place(self) -> bool:
        fds = self._records, self._blocks
        return all(map(partial(is_in_place, folder=self._folder), fds, self._names))

    def close(self) -> None:
        self._cleanup.close()
        self._records = self._blocks = self._direct = -1

    def delete(self) -> None:
        self.close()
        for name in self._names:
            with suppress(OSError):
                os.unlink(name, dir_fd=self._folder)

    def read_records(self, num_slots: int) -> tuple[list[Entry], list[int], list[int]]:
        """Those that are whole, with their slots and their sums."""
        entries, slots, sums = [], [], []
        unpack, head, key = self._fields.unpack_from, _CHECK.size + self._fields.size, b""
        whole_blocks = min(os.fstat(self._blocks).st_size // self._block_bytes, num_slots)
        for first in range(0, whole_blocks, _RECORDS_PER_READ):
            count = min(_RECORDS_PER_READ, whole_blocks - first)
            try:
                data = os.pread(self._records, count * RECORD_BYTES, first * RECORD_BYTES)
            except OSError:
                continue  # A bad sector costs only these.
            for slot, at in enumerate(range(0, len(data) - RECORD_BYTES + 1, RECORD_BYTES), first):
                sum, used_at, key_bytes, parent_bytes, *rest = unpack(data, at + _CHECK.size)
                middle = at + head + key_bytes
                end = middle if parent_bytes == _NO_PARENT else middle + parent_bytes
                check = xxh3_64_intdigest(data[at + _CHECK.size : end], slot)
                if data.startswith(_CHECK.pack(check), at):
                    parent = None if parent_bytes == _NO_PARENT else data[middle:end]
                    parent = key if parent == key else parent  # One copy of most keys.
                    entries.append(Entry(key := data[at + head : middle], parent, used_at, *rest))
                    slots.append(slot)
                    sums.append(sum)
        return entries, slots, sums

    def write_records(
        self, entries: Sequence[Entry], slots: Sequence[int], sums: Sequence[int]
    ) -> None:
        self._write_records(slots, b"".join(map(_record, entries, slots, sums)))

    def read_blocks(self, slots: Sequence[int], memory: memoryview, into: Sequence[int]) -> None:
        """A block past the end of the file is left as it was, and so fails its sum."""
        is_direct = self._direct >= 0 and slots and not self._is_cached(slots[0])
        read = self._read_directly if is_direct else os.preadv
        self._move_blocks(read, slots, memory, into)

    def write_blocks(
        self, slots: Sequence[int], memory: memoryview, origins: Sequence[int]
    ) -> None:
        """Until it has a new record, such a slot has none."""
        self._write_records(slots, bytes(len(slots) * RECORD_BYTES))
        _require(self._move_blocks(os.pwritev, slots, memory, origins))

    def erase(self, slots: Sequence[int]) -> None:
        """Take their records and their bytes out of the files. The slots must ascend."""
        for start, stop in _runs(slots):
            for fd, size in ((self._records, RECORD_BYTES), (self._blocks, self._block_bytes)):
                _zero(fd, slots[start] * size, (slots[stop - 1] + 1) * size)

    def erase_all(self) -> None:
        for fd in (self._records, self._blocks):
            os.ftruncate(fd, 0)

    def sync(self) -> None:
        for fd in (self._blocks, self._records):
            os.fdatasync(fd)

    def _write_records(self, slots: Sequence[int], records: bytes) -> None:
        rows = memoryview(records), range(len(slots)), RECORD_BYTES
        _require(_move(os.pwritev, self._records, slots, *rows))

    def _move_blocks(
        self, transfer: Transfer, slots: Sequence[int], memory: memoryview, rows: Sequence[int]
    ) -> bool:
        return _move(transfer, self._blocks, slots, memory, rows, self._block_bytes)

    def _open_direct(self, stack: ExitStack, num_slots: int) -> None:
        if not num_slots or self._block_bytes % mmap.PAGESIZE:
            return
        fd = os.open(self._names[1], os.O_RDONLY | os.O_DIRECT, dir_fd=self._folder)
        stack.callback(os.close, fd)
        size = num_slots * self._block_bytes
        self._mapping: int = libc.mmap(None, size, PROT_NONE, mmap.MAP_SHARED, fd, 0)
        if self._mapping != -1:  # It is never touched. It only lets us ask what is cached.
            stack.callback(libc.munmap, self._mapping, size)
            self._direct = fd

    def _is_cached(self, slot: int) -> bool:
        at, resident = self._mapping + slot * self._block_bytes, ctypes.c_ubyte()
        failed = _mincore(ctypes.c_void_p(at), ctypes.c_size_t(1), ctypes.byref(resident))
        return bool(failed or resident.value & 1)

    def _read_directly(self, fd: int, rows: list[memoryview], at: int) -> int:
        """What the kernel has not cached goes straight to the pool, which saves it a copy."""
        try:
            return os.preadv(self._direct, rows, at)
        except OSError as error:
            if error.errno != errno.EINVAL:  # That is only some other rule of alignment.
                raise
        return os.preadv(fd, rows, at)


def _record(entry: Entry, slot: int, sum: int) -> bytes:
    key, parent = entry.key, entry.parent
    if parent is not None and _CHECK.size + _FIELDS.size + len(key) + len(parent) > RECORD_BYTES:
        parent = None  # Two keys of over 225 bytes, besides their model's id.
    lengths = len(key), _NO_PARENT if parent is None else len(parent)
    fields = sum, entry.used_at, *lengths, entry.uses, entry.computed_at, entry.tenant
    body = _FIELDS.pack(*fields) + key + (parent or b"")
    return (_CHECK.pack(xxh3_64_intdigest(body, slot)) + body).ljust(RECORD_BYTES, b"\0")


def _zero(fd: int, start: int, stop: int) -> None:
    """A hole needs no room, and gives some back. Not every file system can make one."""
    if libc.fallocate(fd, _PUNCH_HOLE, ctypes.c_int64(start), ctypes.c_int64(stop - start)):
        stop = min(stop, os.fstat(fd).st_size)
        while start < stop:
            start += os.pwrite(fd, bytes(min(stop - start, 1 << 20)), start)


def _runs(slots: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Where the slots follow each other."""
    start = 0
    for at in range(1, len(slots) + 1):
        if at == len(slots) or slots[at] != slots[at - 1] + 1 or at - start == _MAX_BUFFERS:
            yield start, at
            start = at


def _move(
    transfer: Transfer,
    fd: int,
    slots: Sequence[int],
    memory: memoryview,
    rows: Sequence[int],
    size: int,
) -> bool:
    """Between a file's slots and rows of memory. False if some fell short."""
    is_whole = True
    for start, stop in _runs(slots):
        own, at = rows[start:stop], slots[start] * size
        buffers = [memory[own[a] * size : (own[b - 1] + 1) * size] for a, b in _runs(own)]
        while buffers and (count := transfer(fd, buffers, at)):  # A short write says why next time.
            at += count
            while buffers and count >= len(buffers[0]):
                count -= len(buffers.pop(0))
            buffers[:1] = [rest[count:] for rest in buffers[:1]]
        is_whole = is_whole and not buffers
    return is_whole


def _require(is_whole: bool) -> None:
    if not is_whole:
        raise OSError("a write fell short")
