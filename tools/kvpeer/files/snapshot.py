"""Snapshots: safetensors files with `keys` and `blocks`, read and written a piece at a time.

Format 2 is a node's dump. It adds each block's parent, its last use and the length of its key.
Format 3 is a dump of any number of models, whose blocks lie end to end. Four more facts give each
block's model, its uses, its time of computing and its tenant.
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
from p2p.core.layout import ID_BYTES, Layout
from p2p.core.messages import KEPT, MAX_KEY_BYTES, Entry
from tiering.store.slots import model_of

FORMAT_VERSION, DUMP_VERSION, MODELS_VERSION = VERSIONS = "1", "2", "3"
_ITEM_BYTES = {"U8": 1, "I64": 8}
_FACTS = {DUMP_VERSION: 3, MODELS_VERSION: 7}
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
            self.num_blocks, key_bytes = self._shape("keys")
            if key_bytes > MAX_KEY_BYTES:
                raise ValueError(f"its keys have {key_bytes} bytes; the limit is {MAX_KEY_BYTES}")
            metadata = self._file.metadata() or {}
            self._version = metadata.get("format_version", FORMAT_VERSION)
            rows, width = self._shape("blocks")
            self.layouts = _read_layouts(self._version, metadata, width)
            if self._version != MODELS_VERSION and rows != self.num_blocks:
                raise ValueError(f"holds {self.num_blocks} keys but {rows} blocks")
            self._header = json.loads(raw.read(int.from_bytes(raw.read(8), "little")))
            self._data_at = raw.tell()
            if self._version != FORMAT_VERSION:
                self._check_dump(key_bytes, rows * width)
        except SafetensorError as error:
            raise BadInput(f"{path}: not a complete safetensors file ({cause(error)})") from None
        except (OSError, ValueError) as error:
            raise BadInput(f"{path}: {cause(error)}") from None

    @cached_property
    def keys(self) -> list[bytes]:
        if len(self.layouts) > 1:
            raise BadInput(f"{self.path}: it has the keys of several models; copy one with --model")
        if self._version == FORMAT_VERSION:
            return list(self._rows("keys"))
        return [entry.key[ID_BYTES:] for entry in self.entries()]

    def entries(self) -> Iterator[Entry]:
        """In format 1 each block follows the last, and all were used when the file was written."""
        ids = [layout.id for layout in self.layouts]
        if self._version == FORMAT_VERSION:
            parent, used_at = None, max(os.fstat(self._raw.fileno()).st_mtime_ns // 1000, 0)
            for key in map(ids[0].__add__, self._rows("keys")):
                yield Entry(key, parent, used_at)
                parent = key
            return
        facts = chain.from_iterable(piece.tolist() for piece in self._facts())
        rows = zip(self._rows("keys"), self._rows("parents"), facts, strict=True)
        for key, before, (key_bytes, parent_bytes, used_at, model, *rest) in rows:
            parent = None if parent_bytes == _NO_PARENT else ids[model] + before[:parent_bytes]
            yield Entry(ids[model] + key[:key_bytes], parent, used_at, *rest)

    def blocks(self) -> Iterator[NDArray[np.uint8]]:
        if {layout.block_bytes for layout in self.layouts} == {self._shape("blocks")[1]}:
            yield from chain.from_iterable(self._pieces("blocks"))
            return
        at = self._header["blocks"]["data_offsets"][0]
        for model in chain.from_iterable(piece[:, 3].tolist() for piece in self._facts()):
            yield self._read(at, size := self.layouts[model].block_bytes)
            at += size

    def _rows(self, name: str) -> Iterator[bytes]:
        for piece in self._pieces(name):
            yield from piece.view(f"V{piece.shape[1]}").ravel().tolist()

    def _facts(self) -> Iterator[NDArray[np.int64]]:
        for piece in self._pieces("facts"):
            facts = piece.view("<i8")
            lacking = _FACTS[MODELS_VERSION] - facts.shape[1]  # In format 2, those are all 0.
            yield np.pad(facts, [(0, 0), (0, lacking)])

    def _pieces(self, name: str) -> Iterator[NDArray[np.uint8]]:
        tensor = self._header[name]
        count, width = tensor["shape"][0], tensor["shape"][1] * _ITEM_BYTES[tensor["dtype"]]
        step = max(1, min(_PIECE_ROWS, _PIECE_BYTES // width))
        for start in range(0, count, step):
            at, size = tensor["data_offsets"][0] + start * width, min(step, count - start) * width
            yield self._read(at, size).reshape(-1, width)

    def _read(self, at: int, size: int) -> NDArray[np.uint8]:
        """It is not mapped, since a mapped file would count as this process's memory."""
        data = np.empty(size, np.uint8)
        try:
            if os.preadv(self._raw.fileno(), [data.data], self._data_at + at) < size:
                raise BadInput(f"{self.path}: it has shrunk since it was opened")
            return data
        except OSError as error:
            raise BadInput(f"{self.path}: {cause(error)}") from None

    def _shape(self, name: str, kind: str = "U8") -> tuple[int, int]:
        if name not in self._file.keys():  # noqa: SIM118 (it is not a dict)
            is_basic = name in ("keys", "blocks")
            needs = (
                "a snapshot needs 'keys' and 'blocks'"
                if is_basic
                else f"format version {self._version!r} needs it"
            )
            raise ValueError(f"has no tensor named {name!r}; {needs}")
        tensor = self._file.get_slice(name)
        dtype, shape = tensor.get_dtype(), tensor.get_shape()
        if dtype != kind or len(shape) != 2 or not shape[1]:
            wanted = "uint8" if kind == "U8" else "int64"
            raise ValueError(f"{name!r} must be {wanted} with one row each, not {dtype} {shape}")
        return shape[0], shape[1]

    def _check_dump(self, key_bytes: int, all_bytes: int) -> None:
        shapes, facts = (self._shape("parents"), self._shape("facts", "I64")), _FACTS[self._version]
        if shapes != ((self.num_blocks, key_bytes), (self.num_blocks, facts)):
            raise ValueError("its 'parents' or 'facts' do not match its 'keys'")
        sizes = np.array([layout.block_bytes for layout in self.layouts])
        for piece in self._facts():
            is_too_low = (piece < [0, _NO_PARENT, 0, 0, 0, 0, 0]).any()
            if is_too_low or (piece[:, [0, 1, 4]] > [key_bytes, key_bytes, KEPT]).any():
                raise ValueError("its 'facts' give a length or a time that cannot be right")
            if (piece[:, 3] >= len(sizes)).any():
                raise ValueError("its 'facts' name a model that it does not have")
            all_bytes -= sum(sizes[piece[:, 3]].tolist())
        if all_bytes:
            raise ValueError("its 'blocks' are not as long as its 'facts' say")

    @property
    def all_bytes(self) -> int:
        rows, width = self._shape("blocks")
        return rows * width


def fit(snapshots: Sequence[Snapshot], capacity: int) -> bool:
    """A key that repeats takes one slot. Stops reading as soon as there are too many."""
    if sum(snapshot.all_bytes for snapshot in snapshots) <= capacity:
        return True
    for layout in {layout.id: layout for each in snapshots for layout in each.layouts}.values():
        keys = (
            entry.key
            for each in snapshots
            if layout.id in [m.id for m in each.layouts]
            for entry in each.entries()
        )
        own = (hash(key) for key in keys if key.startswith(layout.id))
        capacity -= layout.block_bytes * _count_distinct(own, capacity // layout.block_bytes)
        if capacity < 0:
            return False
    return True


def _count_distinct(hashes: Iterator[int], most: int) -> int:
    seen = np.empty(0, np.int64)  # A tenth of what a set of the keys would take.
    while len(piece := np.fromiter(islice(hashes, most + _PIECE_ROWS), np.int64)):
        seen = np.concatenate([seen, piece])
        seen.sort()
        seen = seen[np.append(True, seen[1:] != seen[:-1])]
        if len(seen) > most:
            break
    return len(seen)


class SnapshotWriter:
    """Appends blocks to a temporary file beside `path`. Only `save` touches anything else."""

    def __init__(self, path: Path, layouts: list[Layout], keys: list[bytes] | None = None) -> None:
        """Without `keys` it writes a dump, and each block comes with its entry."""
        self._layouts, self._keys = layouts, keys
        self._entries: list[Entry] = []
        self.num_blocks = self._block_bytes = 0
        self._temporary = path.with_name(f".kvpeer-{secrets.token_hex(8)}.tmp")
        self._file = os.fdopen(os.open(self._temporary, _NEW_FILE, 0o600), "wb")
        # How many blocks will come is not known yet, so leave room for the longest header.
        # Padding the header with spaces is part of the format; this much aligns the blocks.
        longest = 64 + len(self._header(1 << 40, MAX_KEY_BYTES, 1 << 60))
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
        self.num_blocks, self._block_bytes = self.num_blocks + 1, self._block_bytes + len(block)

    def save(self, path: Path) -> None:
        """Put the blocks so far at `path`, all at once."""
        if self._keys is None:
            key_bytes = self._write_entries()
        else:
            key_bytes = len(self._keys[0])
            self._file.writelines(self._keys[: self.num_blocks])
        header = self._header(self.num_blocks, key_bytes, self._block_bytes)
        header = header.ljust(self._blocks_at - 8)
        self._file.seek(0)
        self._file.write(len(header).to_bytes(8, "little") + header)
        self._file.flush()
        os.fsync(self._file.fileno())
        self._temporary.replace(path)

    def _write_entries(self) -> int:
        """Returns the width of a row of keys."""
        entries, held = self._entries, {model_of(entry.key) for entry in self._entries}
        self._layouts = [layout for layout in self._layouts if layout.id in held]
        numbers = {layout.id: number for number, layout in enumerate(self._layouts)}
        width = max(max(len(e.key), len(e.parent or b"")) - ID_BYTES for e in entries) or 1
        self._file.writelines(e.key[ID_BYTES:].ljust(width, b"\0") for e in entries)
        self._file.writelines((e.parent or b"")[ID_BYTES:].ljust(width, b"\0") for e in entries)
        for e in entries:
            parent_bytes = _NO_PARENT if e.parent is None else len(e.parent) - ID_BYTES
            facts = len(e.key) - ID_BYTES, parent_bytes, e.used_at, numbers[model_of(e.key)]
            self._file.write(struct.pack("<7q", *facts, e.uses, e.computed_at, e.tenant))
        return width

    def _header(self, count: int, key_bytes: int, all_bytes: int) -> bytes:
        layout, sizes = self._layouts[0], {layout.block_bytes for layout in self._layouts}
        blocks = (count, layout.block_bytes) if len(sizes) == 1 else (all_bytes, 1)
        tensors = [("blocks", "U8", *blocks), ("keys", "U8", count, key_bytes)]
        if self._keys is None:
            version = MODELS_VERSION
            metadata = {"models": json.dumps(msgspec.to_builtins(self._layouts))}
            tensors += [
                ("parents", "U8", count, key_bytes),
                ("facts", "I64", count, _FACTS[version]),
            ]
        else:
            version = FORMAT_VERSION
            metadata = {"fingerprint": layout.fingerprint, "hash_seed": layout.hash_seed}
            metadata["fields"] = json.dumps(dict(layout.fields))
        header: dict[str, object] = {"__metadata__": {"format_version": version, **metadata}}
        start = 0
        for name, kind, rows, width in tensors:
            end = start + rows * width * _ITEM_BYTES[kind]
            header[name] = {"dtype": kind, "shape": [rows, width], "data_offsets": [start, end]}
            start = end
        return json.dumps(header).encode()


def _read_layouts(version: str, metadata: dict[str, str], block_bytes: int) -> list[Layout]:
    if version not in VERSIONS:
        raise ValueError(f"has format version {version!r}, but this kvpeer reads 1, 2 and 3")
    if version == MODELS_VERSION:
        try:
            layouts = msgspec.json.decode(metadata.get("models", ""), type=list[Layout])
        except msgspec.DecodeError as error:
            raise ValueError(f"its 'models' metadata is not a list of layouts: {error}") from None
        if not layouts or not all(0 < layout.block_bytes < 1 << 40 for layout in layouts):
            raise ValueError("its 'models' metadata has no model, or an impossible block size")
        return layouts
    try:
        fields = msgspec.json.decode(metadata.get("fields", "{}"), type=dict[str, str])
    except msgspec.DecodeError as error:
        raise ValueError(f"its 'fields' metadata is not a JSON object of text: {error}") from None
    fingerprint, hash_seed = metadata.get("fingerprint", ""), metadata.get("hash_seed", "")
    return [Layout(block_bytes, fingerprint, hash_seed, fields)]
