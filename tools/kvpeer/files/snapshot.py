"""Snapshots: safetensors files with `keys` and `blocks`, read and written a piece at a time."""

import json
import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Self, cast

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from kvpeer.console import BadInput, cause
from p2p.core.layout import Layout
from p2p.core.messages import MAX_KEY_BYTES

FORMAT_VERSION = "1"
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
            path.open("rb").close()  # Names the cause better than safetensors does.
            self._file = cast(Any, safe_open(path, framework="numpy"))
            num_keys, key_bytes = self._shape("keys")
            num_blocks, block_bytes = self._shape("blocks")
            if num_keys != num_blocks:
                raise ValueError(f"holds {num_keys} keys but {num_blocks} blocks")
            if key_bytes > MAX_KEY_BYTES:
                raise ValueError(f"its keys have {key_bytes} bytes; the limit is {MAX_KEY_BYTES}")
            self.layout = _read_layout(self._file.metadata() or {}, block_bytes)
            self.num_blocks = num_blocks
        except SafetensorError as error:
            raise BadInput(f"{path}: not a complete safetensors file ({cause(error)})") from None
        except (OSError, ValueError) as error:
            raise BadInput(f"{path}: {cause(error)}") from None

    @cached_property
    def keys(self) -> list[bytes]:
        return list(self.each_key())

    def each_key(self) -> Iterator[bytes]:
        for piece in self._pieces("keys"):
            yield from piece.view(f"V{piece.shape[1]}").ravel().tolist()

    def blocks(self) -> Iterator[NDArray[np.uint8]]:
        for piece in self._pieces("blocks"):
            yield from piece

    def _pieces(self, name: str) -> Iterator[NDArray[np.uint8]]:
        count, width = self._shape(name)
        step = max(1, min(_PIECE_ROWS, _PIECE_BYTES // width))
        for start in range(0, count, step):
            yield self._file.get_slice(name)[start : min(start + step, count)]

    def _shape(self, name: str) -> tuple[int, int]:
        if name not in self._file.keys():  # noqa: SIM118 (it is not a dict)
            raise ValueError(f"has no tensor named {name!r}; a snapshot needs 'keys' and 'blocks'")
        tensor = self._file.get_slice(name)
        dtype, shape = tensor.get_dtype(), tensor.get_shape()
        if dtype != "U8" or len(shape) != 2 or not shape[1]:
            raise ValueError(f"{name!r} must be uint8 with one row each, not {dtype} {shape}")
        return shape[0], shape[1]


def common_layout(snapshots: Sequence[Snapshot]) -> Layout:
    """One that is true of all their blocks, since a node states only one."""
    first, *others = snapshots
    for other in others:
        if other.layout != first.layout:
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

    def __init__(self, path: Path, layout: Layout, keys: list[bytes]) -> None:
        self._layout = layout
        self._keys = keys
        self.num_blocks = 0
        self._temporary = path.with_name(f".kvpeer-{secrets.token_hex(8)}.tmp")
        self._file = self._temporary.open("xb")
        # How many blocks will come is not known yet, so leave room for the longest header.
        # Padding the header with spaces is part of the format; this much aligns the blocks.
        longest = 8 + len(self._header(len(keys)))
        self._blocks_at = longest + -longest % 4096
        self._file.seek(self._blocks_at)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._temporary.unlink(missing_ok=True)
        with suppress(OSError):  # A full disk fails again here, on bytes that nobody wants.
            self._file.close()

    def append(self, block: NDArray[np.uint8]) -> None:
        """Add the block of the next key."""
        self._file.write(block.data)
        self.num_blocks += 1

    def save(self, path: Path) -> None:
        """Put the blocks so far at `path`, all at once."""
        self._file.writelines(self._keys[: self.num_blocks])
        header = self._header(self.num_blocks).ljust(self._blocks_at - 8)
        self._file.seek(0)
        self._file.write(len(header).to_bytes(8, "little") + header)
        self._file.flush()
        os.fsync(self._file.fileno())
        if path.exists():
            shutil.copymode(path, self._temporary)
        self._temporary.replace(path)

    def _header(self, count: int) -> bytes:
        layout = self._layout
        header: dict[str, object] = {
            "__metadata__": {
                "format_version": FORMAT_VERSION,
                "fingerprint": layout.fingerprint,
                "hash_seed": layout.hash_seed,
                "fields": json.dumps(dict(layout.fields)),
            }
        }
        start = 0
        for name, width in (("blocks", layout.block_bytes), ("keys", len(self._keys[0]))):
            end = start + count * width
            header[name] = {"dtype": "U8", "shape": [count, width], "data_offsets": [start, end]}
            start = end
        return json.dumps(header).encode()


def _read_layout(metadata: dict[str, str], block_bytes: int) -> Layout:
    version = metadata.get("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        raise ValueError(f"has format version {version!r}, but this kvpeer reads {FORMAT_VERSION}")
    try:
        fields = msgspec.json.decode(metadata.get("fields", "{}"), type=dict[str, str])
    except msgspec.DecodeError as error:
        raise ValueError(f"its 'fields' metadata is not a JSON object of text: {error}") from None
    fingerprint, hash_seed = metadata.get("fingerprint", ""), metadata.get("hash_seed", "")
    return Layout(block_bytes, fingerprint, hash_seed, fields)
