"""The files in a disk's folder. docs/wire.md describes the format.

Nothing here depends on the order in which writes reach the device. A record that is torn fails its
own check, and a block that is torn, or has been replaced, fails the sum in its record.
"""

import ctypes
import errno
import fcntl
import mmap
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from p2p import Layout
from p2p.interface import Entry, printable
from transports import forks
from transports.pages import PROT_NONE, libc

FORMAT_VERSION = 1
# Without its header no block could be trusted, so there are two copies.
HEADERS, RECORDS, BLOCKS = (
    ("kvpeer-header", "kvpeer-header-copy"),
    "kvpeer-records",
    "kvpeer-blocks",
)
MAX_HEADER_BYTES = 4 << 20  # More than the largest layout.

RECORD_BYTES = 512  # A sector, which a device writes whole.
_CHECK, _FIELDS = struct.Struct("<Q"), struct.Struct("<QQHH")
_RECORD_HEAD = struct.Struct("<QQQHH")  # The two together: check, sum, last use and two lengths.
_NO_PARENT = 0xFFFF
_RECORDS_PER_READ = 8192
_MAX_BUFFERS = 1024  # In one call of the kernel's.
_PUNCH_HOLE = 1 | 2  # FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE

_mincore = ctypes.PyDLL(None).mincore  # It keeps the GIL, which could take 5 ms to get back.

Transfer = Callable[[int, list[memoryview], int], int]


class _Version(msgspec.Struct):
    format: int


class _Header(_Version):
    layout: Layout


def stored_layout(folder: str) -> Layout | None:
    """That of the blocks in a folder, if it has been used. Raises `ValueError`."""
    for name in HEADERS:
        try:
            with Path(folder, name).open("rb") as file:
                text, _, check = file.read(MAX_HEADER_BYTES).rstrip().rpartition(b"\n")
        except PermissionError as error:
            raise ValueError(f"cannot use {folder} as a disk: {error.strerror}") from None
        except OSError:
            continue
        if check != xxh3_64_hexdigest(text).encode():
            continue
        if (version := msgspec.json.decode(text, type=_Version).format) != FORMAT_VERSION:
            raise ValueError(f"{folder} has format {version}, and this kvpeer {FORMAT_VERSION}")
        return msgspec.json.decode(text, type=_Header).layout
    with suppress(OSError):
        if Path(folder, RECORDS).stat().st_size:
            raise ValueError(
                f"{folder} has blocks, but no readable header to say whose they are: "
                "delete its files, or use another folder"
            )
    return None


class DiskFiles:
    """Any thread may read or write, in slots that it holds."""

    def __init__(self, folder: str, layout: Layout, num_slots: int) -> None:
        """Raises `ValueError`, having changed nothing, if the folder cannot be this node's."""
        self._folder, self._num_slots = Path(folder), num_slots
        self._stated: Layout | None = None  # What the headers are known to say.
        self._records = self._blocks = self._direct = -1
        with ExitStack() as stack:
            try:
                self._folder.mkdir(0o700, parents=True, exist_ok=True)
                with forks.held_off():
                    self._lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                    forks.keep_lock_from_children(self, self._lock)
                stack.callback(os.close, self._lock)
                stack.callback(forks.forget, self)
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another node is using {folder} as its disk") from None
            except OSError as error:
                cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
                raise ValueError(f"cannot use {folder} as a disk: {cause}") from None
            stored = stored_layout(folder)
            try:
                self.layout = layout.joined(stored) if stored else layout
            except ValueError as error:
                raise ValueError(
                    f"{folder} holds another model's blocks: {printable(str(error), 2000)}. "
                    "Give this model a folder of its own, or delete that one's files"
                ) from None
            self._cleanup = stack.pop_all()

    def state_layout(self) -> None:
        """Bring the headers up to `layout`, which gains a field before any block that needs it."""
        if (layout := self.layout) is self._stated:
            return
        text = msgspec.json.encode(_Header(FORMAT_VERSION, layout))
        header = b"%s\n%s\n" % (text, xxh3_64_hexdigest(text).encode())
        for name in HEADERS:  # One at a time, so that the other is always whole.
            with os.fdopen(self._create(name), "r+b") as file:
                if file.read(MAX_HEADER_BYTES) != header:
                    file.seek(0)
                    file.write(header)
                    file.truncate()
                    os.fsync(file.fileno())
        self._stated = layout

    def open(self) -> None:
        """Raises `OSError`, and may then be tried again."""
        self.state_layout()
        with ExitStack() as stack:
            fds = []
            for name, size in ((RECORDS, RECORD_BYTES), (BLOCKS, self.layout.block_bytes)):
                fds.append(fd := self._create(name))
                stack.callback(os.close, fd)
                if os.fstat(fd).st_size > self._num_slots * size:  # Its capacity has been cut.
                    os.ftruncate(fd, self._num_slots * size)
            os.fsync(self._lock)
            with suppress(OSError):  # Not every file system has direct reads.
                self._open_direct(stack)
            self._records, self._blocks = fds
            self._cleanup.enter_context(stack.pop_all())

    @property
    def is_open(self) -> bool:
        return self._blocks >= 0

    def close(self) -> None:
        with forks.held_off():
            self._cleanup.close()

    def read_records(self) -> tuple[list[Entry], list[int], list[int]]:
        """Those that are whole, with their slots and their sums."""
        entries, slots, sums = [], [], []
        unpack, head, key = _RECORD_HEAD.unpack_from, _RECORD_HEAD.size, b""
        whole_blocks = os.fstat(self._blocks).st_size // self.layout.block_bytes
        for first in range(0, whole_blocks, _RECORDS_PER_READ):
            count = min(_RECORDS_PER_READ, whole_blocks - first)
            try:
                data = os.pread(self._records, count * RECORD_BYTES, first * RECORD_BYTES)
            except OSError:
                continue  # A bad sector costs only these.
            for slot, at in enumerate(range(0, len(data) - RECORD_BYTES + 1, RECORD_BYTES), first):
                check, sum, used_at, key_bytes, parent_bytes = unpack(data, at)
                middle = at + head + key_bytes
                end = middle if parent_bytes == _NO_PARENT else middle + parent_bytes
                if check == xxh3_64_intdigest(data[at + _CHECK.size : end], slot):
                    parent = None if parent_bytes == _NO_PARENT else data[middle:end]
                    parent = key if parent == key else parent  # One copy of most keys.
                    entries.append(Entry(key := data[at + head : middle], parent, used_at))
                    slots.append(slot)
                    sums.append(sum)
        return entries, slots, sums

    def write_records(
        self, entries: Sequence[Entry], slots: Sequence[int], sums: Sequence[int]
    ) -> None:
        self._write_records(slots, b"".join(map(_record, entries, slots, sums)))

    def erase_records(self, slots: Sequence[int]) -> None:
        for start in range(0, len(slots), _RECORDS_PER_READ):
            part = slots[start : start + _RECORDS_PER_READ]
            self._write_records(part, bytes(len(part) * RECORD_BYTES))

    def read_blocks(self, slots: Sequence[int], memory: memoryview, into: Sequence[int]) -> None:
        """A block past the end of the file is left as it was, and so fails its sum."""
        is_direct = self._direct >= 0 and slots and not self._is_cached(slots[0])
        read = self._read_directly if is_direct else os.preadv
        self._move_blocks(read, slots, memory, into)

    def write_blocks(
        self, slots: Sequence[int], memory: memoryview, origins: Sequence[int]
    ) -> None:
        _require(self._move_blocks(os.pwritev, slots, memory, origins))

    def discard_blocks(self, slots: Sequence[int]) -> None:
        """Take their bytes out of the file, if the file system can."""
        size = self.layout.block_bytes
        for start, stop in _runs(slots):
            span = map(ctypes.c_int64, (slots[start] * size, (stop - start) * size))
            libc.fallocate(self._blocks, _PUNCH_HOLE, *span)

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
        return _move(transfer, self._blocks, slots, memory, rows, self.layout.block_bytes)

    def _open_direct(self, stack: ExitStack) -> None:
        if self.layout.block_bytes % mmap.PAGESIZE:
            return
        fd = os.open(BLOCKS, os.O_RDONLY | os.O_DIRECT, dir_fd=self._lock)
        stack.callback(os.close, fd)
        size = self._num_slots * self.layout.block_bytes
        self._mapping: int = libc.mmap(None, size, PROT_NONE, mmap.MAP_SHARED, fd, 0)
        if self._mapping != -1:  # It is never touched. It only lets us ask what is cached.
            stack.callback(libc.munmap, self._mapping, size)
            self._direct = fd

    def _is_cached(self, slot: int) -> bool:
        at, resident = self._mapping + slot * self.layout.block_bytes, ctypes.c_ubyte()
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

    def _create(self, name: str) -> int:
        return os.open(name, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=self._lock)


def _record(entry: Entry, slot: int, sum: int) -> bytes:
    key, parent = entry.key, entry.parent
    if parent is not None and _RECORD_HEAD.size + len(key) + len(parent) > RECORD_BYTES:
        parent = None  # Two keys of over 242 bytes.
    lengths = len(key), _NO_PARENT if parent is None else len(parent)
    body = _FIELDS.pack(sum, entry.used_at, *lengths) + key + (parent or b"")
    return (_CHECK.pack(xxh3_64_intdigest(body, slot)) + body).ljust(RECORD_BYTES, b"\0")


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
