"""A disk's folder: its lock, and the header that says which models its blocks belong to."""

import fcntl
import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec
from xxhash import xxh3_64_hexdigest

from p2p import Layout
from tiering.store.disk.files import BLOCKS, RECORDS, BlockFiles, create
from tiering.store.ranking import rekeyed
from transports import forks

FORMAT_VERSION = 2
# Without its header no block could be trusted, so there are two copies.
HEADERS = ("kvpeer-header", "kvpeer-header-copy")
MAX_HEADER_BYTES = 1 << 28  # Room for tens of thousands of models.


class _Header(msgspec.Struct, omit_defaults=True):
    format: int
    models: Sequence[Layout] = ()
    layout: Layout | None = None  # Format 1 had one model.


class _Version(msgspec.Struct):
    format: int


class Folder:
    def __init__(self, path: str) -> None:
        """Raises `ValueError`, having changed no file, if the folder cannot be this node's."""
        self._stated: Sequence[Layout] | None = None  # What the headers are known to say.
        with ExitStack() as stack:
            try:
                Path(path).mkdir(0o700, parents=True, exist_ok=True)
                with forks.held_off():
                    self.fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
                    forks.keep_lock_from_children(self, self.fd)
                stack.callback(os.close, self.fd)
                stack.callback(forks.forget, self)
                fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ValueError(f"another node is using {path} as its disk") from None
            except OSError as error:
                cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
                raise ValueError(f"cannot use {path} as a disk: {cause}") from None
            header = _read_header(path)
            self._of_format_1 = header.layout
            self.found = [header.layout] if header.layout else header.models
            self._cleanup = stack.pop_all()

    def state(self, models: Sequence[Layout]) -> None:
        """Bring the headers up to date, before any block that needs it. Raises `OSError`."""
        if models is self._stated and all(os.access(n, os.F_OK, dir_fd=self.fd) for n in HEADERS):
            return
        if self._of_format_1:
            self._migrate(self._of_format_1)
        text = msgspec.json.encode(_Header(FORMAT_VERSION, models))
        header = b"%s\n%s\n" % (text, xxh3_64_hexdigest(text).encode())
        for name in HEADERS:  # One at a time, so that the other is always whole.
            with os.fdopen(create(self.fd, name), "r+b") as file:
                if file.read(len(header) + 1) != header:
                    file.seek(0)
                    file.write(header)
                    file.truncate()
                    os.fsync(file.fileno())
        with suppress(FileNotFoundError):
            os.unlink(RECORDS, dir_fd=self.fd)  # Those of format 1.
        self._stated, self._of_format_1 = models, None

    def close(self) -> None:
        with forks.held_off():
            self._cleanup.close()

    def _migrate(self, layout: Layout) -> None:
        """Until the header changes this can be done again, so a crash loses nothing."""
        size, id = layout.block_bytes, layout.id
        with suppress(FileNotFoundError):
            os.rename(BLOCKS, f"{BLOCKS}-{size}", src_dir_fd=self.fd, dst_dir_fd=self.fd)
        with ExitStack() as stack:
            old, new = BlockFiles(self.fd, size, is_format_1=True), BlockFiles(self.fd, size)
            for files in (old, new):
                files.open()
                stack.callback(files.close)
            entries, slots, sums = old.read_records(old.count_slots())
            new.write_records([rekeyed(entry, id.__add__) for entry in entries], slots, sums)
            new.sync()


def _read_header(folder: str) -> _Header:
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
        if (version := msgspec.json.decode(text, type=_Version).format) not in (1, FORMAT_VERSION):
            raise ValueError(f"{folder} has format {version}, and this kvpeer {FORMAT_VERSION}")
        return msgspec.json.decode(text, type=_Header)
    with suppress(OSError):
        if any(records.stat().st_size for records in Path(folder).glob(f"{RECORDS}*")):
            raise ValueError(
                f"{folder} has blocks, but no readable header to say whose they are: "
                "delete its files, or use another folder"
            )
    return _Header(FORMAT_VERSION)
