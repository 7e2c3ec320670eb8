"""Snapshots: safetensors files with `keys` and `blocks`, read and written a piece at a time.

Format 2 is a node's dump. It adds each block's parent, its last use and the length of its key.
"""

import json
import os
import secrets
import struct
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, Self, cast

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from kvpeer.console import BadInput, cause
from p2p.core.layout import Layout
from p2p.core.messages import MAX_KEY_BYTES, Entry

FORMAT_VERSION, DUMP_VERSION = "1", "2"
_ITEM_BYTES = {"U8": 1, "I64": 8}
_NO_PARENT = -1
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
# Enough that a read costs little beside what is done with it, and little memory.
_PIECE_BYTES, _PIECE_ROWS = 16 << 20, 1 << 16


def is_snapshot(path: Path) -> bool:
    """A safetensors file starts with its header's length in eight bytes, then the header."""
    with suppress(OSError):
        if path.is_file():  # Peeking into a pipe would take its first keys.
            with path.open("rb") as file:
                return file.read(9)[4:] == b"\0\0\0\0{"
    return False


class Snapshot:
    """A checked snapshot. Its keys and blocks stay on disk until they are asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            # It is opened once, since a newer dump may take its name while it is being read.
            self._raw = raw = path.open("rb")
            weakref.finalize(self, raw.close)
            self._file = cast(Any, safe_open(f"/proc/self/fd/{raw.fileno()}", framework="numpy"))
            num_keys, key_bytes = self._shape("keys")
            num_blocks, block_bytes = self._shape("blocks")
            if num_keys != num_blocks:
                raise ValueError(f"holds {num_keys} keys but {num_blocks} blocks")
            if key_bytes > MAX_KEY_BYTES:
                raise ValueError(f"its keys have {key_bytes} bytes; the limit is {MAX_KEY_BYTES}")
            metadata = self._file.metadata() or {}
            self.layout = _read_layout(metadata, block_bytes)
            self.num_blocks, self.is_dump = (
                num_blocks,
                metadata.get("format_version") == DUMP_VERSION,
            )
            self._header = json.loads(raw.read(int.from_bytes(raw.read(8), "little")))
            self._data_at = raw.tell()
            if self.is_dump:
                self._check_dump(key_bytes)
        except SafetensorError as error:
            raise BadInput(f"{path}: not a complete safetensors file ({cause(error)})") from None
        except (OSError, ValueError) as error:
            raise BadInput(f"{path}: {cause(error)}") from None

    @cached_property
    def keys(self) -> list[bytes]:
        return list(self.each_key())

    def each_key(self) -> Iterator[bytes]:
        return (entry.key for entry in self.entries()) if self.is_dump else self._rows("keys")

    def entries(self) -> Iterator[Entry]:
        """In format 1 each block follows the last, and all were used when the file was written."""
        if not self.is_dump:
            parent, used_at = None, max(os.fstat(self._raw.fileno()).st_mtime_ns // 1000, 0)
            for key in self._rows("keys"):
                yield Entry(key, parent, used_at)
                parent = key
            return
        facts = chain.from_iterable(piece.tolist() for piece in self._facts())
        rows = zip(self._rows("keys"), self._rows("parents"), facts, strict=True)
        for key, parent, (key_bytes, parent_bytes, used_at) in rows:
            has_parent = parent_bytes != _NO_PARENT
            yield Entry(key[:key_bytes], parent[:parent_bytes] if has_parent else None, used_at)

    def blocks(self) -> Iterator[NDArray[np.uint8]]:
        for piece in self._pieces("blocks"):
            yield from piece

    def _rows(self, name: str) -> Iterator[bytes]:
        for piece in self._pieces(name):
            yield from piece.view(f"V{piece.shape[1]}").ravel().tolist()

    def _facts(self) -> Iterator[NDArray[np.int64]]:
        return (piece.view("<i8") for piece in self._pieces("facts"))

    def _pieces(self, name: str) -> Iterator[NDArray[np.uint8]]:
        """Read, and not mapped, since a mapped file would count as this process's memory."""
        tensor = self._header[name]
        count, width = tensor["shape"][0], tensor["shape"][1] * _ITEM_BYTES[tensor["dtype"]]
        step = max(1, min(_PIECE_ROWS, _PIECE_BYTES // width))
        at = self._data_at + tensor["data_offsets"][0]
        try:
            for start in range(0, count, step):
                piece = np.empty((min(step, count - start), width), np.uint8)
                if os.preadv(self._raw.fileno(), [piece.data], at + start * width) < piece.size:
                    raise BadInput(f"{self.path}: it has shrunk since it was opened")
                yield piece
        except OSError as error:
            raise BadInput(f"{self.path}: {cause(error)}") from None

    def _shape(self, name: str, kind: str = "U8") -> tuple[int, int]:
        if name not in self._file.keys():  # noqa: SIM118 (it is not a dict)
            is_basic = name in ("keys", "blocks")
            needs = (
                "a snapshot needs 'keys' and 'blocks'"
                if is_basic
                else "format version '2' needs it"
            )
            raise ValueError(f"has no tensor named {name!r}; {needs}")
        tensor = self._file.get_slice(name)
        dtype, shape = tensor.get_dtype(), tensor.get_shape()
        if dtype != kind or len(shape) != 2 or not shape[1]:
            wanted = "uint8" if kind == "U8" else "int64"
            raise ValueError(f"{name!r} must be {wanted} with one row each, not {dtype} {shape}")
        return shape[0], shape[1]

    def _check_dump(self, key_bytes: int) -> None:
        shapes = self._shape("parents"), self._shape("facts", "I64")
        if shapes != ((self.num_blocks, key_bytes), (self.num_blocks, 3)):
            raise ValueError("its 'parents' or 'facts' do not match its 'keys'")
        for piece in self._facts():
            if (piece < [0, _NO_PARENT, 0]).any() or (piece[:, :2] > key_bytes).any():
                raise ValueError("its 'facts' give a length or a time that cannot be right")


def common_layout(snapshots: Sequence[Snapshot]) -> Layout:
    """One that is true of all their blocks, since a node states only one."""
    first, *others = snapshots
    for other in others:
        if other.layout.unlabelled() != first.layout.unlabelled():
            why = "one states more of its model than the other"
            if differences := first.layout.differences(other.layout):
                name, (ours, theirs) = next(iter(differences.items()))
                why = f"{name} is {ours!r} in the first and {theirs!r} in the second"
            raise BadInput(f"{first.path} and {other.path} cannot share a node: {why}")
    return first.layout


def fit(snapshots: Sequence[Snapshot], num_slots: int) -> bool:
    """A key that repeats takes one slot. Stops reading as soon as there are too many."""
    if sum(snapshot.num_blocks for snapshot in snapshots) <= num_slots:
        return True
    hashes = (hash(key) for snapshot in snapshots for key in snapshot.each_key())
    seen = np.empty(0, np.int64)  # A tenth of what a set of the keys would take.
    while len(piece := np.fromiter(islice(hashes, num_slots + _PIECE_ROWS), np.int64)):
        seen = np.concatenate([seen, piece])
        seen.sort()
        seen = seen[np.append(True, seen[1:] != seen[:-1])]
        if len(seen) > num_slots:
            return False
    return True


class SnapshotWriter:
    """Appends blocks to a temporary file beside `path`. Only `save` touches anything else."""

    def __init__(self, path: Path, layout: Layout, keys: list[bytes] | None = None) -> None:
        """Without `keys` it writes a dump, and each block comes with its entry."""
        self._layout, self._keys = layout, keys
        self._entries: list[Entry] = []
        self.num_blocks = 0
        self._temporary = path.with_name(f".kvpeer-{secrets.token_hex(8)}.tmp")
        self._file = os.fdopen(os.open(self._temporary, _NEW_FILE, 0o600), "wb")
        # How many blocks will come is not known yet, so leave room for the longest header.
        # Padding the header with spaces is part of the format; this much aligns the blocks.
        longest = 8 + len(self._header(1 << 40, MAX_KEY_BYTES))
        self._blocks_at = longest + -longest % 4096
        self._file.seek(self._blocks_at)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._temporary.unlink(missing_ok=True)
        with suppress(OSError):  # A full disk fails again here, on bytes that nobody wants.
            self._file.close()

    def append(self, block: NDArray[np.uint8], entry: Entry | None = None) -> None:
        """Add the block of the next key, or of `entry`."""
        self._file.write(block.data)
        self._entries += [entry] if entry else []
        self.num_blocks += 1

    def save(self, path: Path) -> None:
        """Put the blocks so far at `path`, all at once."""
        if self._keys is None:
            key_bytes = self._write_entries()
        else:
            key_bytes = len(self._keys[0])
            self._file.writelines(self._keys[: self.num_blocks])
        header = self._header(self.num_blocks, key_bytes).ljust(self._blocks_at - 8)
        self._file.seek(0)
        self._file.write(len(header).to_bytes(8, "little") + header)
        self._file.flush()
        os.fsync(self._file.fileno())
        self._temporary.replace(path)

    def _write_entries(self) -> int:
        """Returns the width of a row of keys."""
        entries = self._entries
        width = max(max(len(entry.key), len(entry.parent or b""), 1) for entry in entries)
        self._file.writelines(entry.key.ljust(width, b"\0") for entry in entries)
        self._file.writelines((entry.parent or b"").ljust(width, b"\0") for entry in entries)
        for entry in entries:
            parent_bytes = _NO_PARENT if entry.parent is None else len(entry.parent)
            self._file.write(struct.pack("<3q", len(entry.key), parent_bytes, entry.used_at))
        return width

    def _header(self, count: int, key_bytes: int) -> bytes:
        layout, is_dump = self._layout, self._keys is None
        header: dict[str, object] = {
            "__metadata__": {
                "format_version": DUMP_VERSION if is_dump else FORMAT_VERSION,
                "fingerprint": layout.fingerprint,
                "hash_seed": layout.hash_seed,
                "fields": json.dumps(dict(layout.fields)),
            }
        }
        start, tensors = 0, [("blocks", "U8", layout.block_bytes), ("keys", "U8", key_bytes)]
        tensors += [("parents", "U8", key_bytes), ("facts", "I64", 3)] * is_dump
        for name, kind, width in tensors:
            end = start + count * width * _ITEM_BYTES[kind]
            header[name] = {"dtype": kind, "shape": [count, width], "data_offsets": [start, end]}
            start = end
        return json.dumps(header).encode()


def _read_layout(metadata: dict[str, str], block_bytes: int) -> Layout:
    version = metadata.get("format_version", FORMAT_VERSION)
    if version not in (FORMAT_VERSION, DUMP_VERSION):
        raise ValueError(f"has format version {version!r}, but this kvpeer reads 1 and 2")
    try:
        fields = msgspec.json.decode(metadata.get("fields", "{}"), type=dict[str, str])
    except msgspec.DecodeError as error:
        raise ValueError(f"its 'fields' metadata is not a JSON object of text: {error}") from None
    fingerprint, hash_seed = metadata.get("fingerprint", ""), metadata.get("hash_seed", "")
    return Layout(block_bytes, fingerprint, hash_seed, fields)
