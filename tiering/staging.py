"""Copies between an engine's paged KV tensors, on any device, and the slots of a tier's pool.

A slot holds one head group of one block, as `[layer][kv][head][token][dim]`. Neither the engine's
layout nor its number of ranks shows in that, so the two sides of a hand-off may differ in both.
Importing this module imports torch.
"""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

from p2p.interface import parse_size
from tiering.keys import ArrayLike, Model
from tiering.node.offer import Offer
from tiering.ranks.shard import Shard
from tiering.tier import Tier

# A layout names the axes of one layer's tensor. Any order will do; `kv` and `head` are optional.
TOKEN_MAJOR = "kv block token head dim"
HEAD_MAJOR = "kv block head token dim"
LATENT = "block token dim"

_AXES = ["block", "kv", "head", "token", "dim"]
# Elements move as integers of their size: no bit changes, and fp8 has few operations of its own.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

BlockTable = Sequence[int] | ArrayLike


class Staging:
    """`layers` are the engine's own tensors, holding the heads of `shard`, or by default all.

    On CUDA, copies run on a side stream. They start after the work on the caller's current stream,
    and that stream's later work waits for them.
    """

    def __init__(
        self,
        layers: Iterable[torch.Tensor],
        layout: str = TOKEN_MAJOR,
        shard: Shard | None = None,
        batch_bytes: int | str = "32MiB",
    ) -> None:
        layers = _checked_layers(layers)
        self._dtype, self._device = layers[0].dtype, layers[0].device
        views = [_in_slot_order(layer, layout) for layer in layers]
        self._num_pages, _, heads, _, _ = views[0].shape
        self.shard = shard = shard or Shard(heads)
        if heads != len(shard.heads):
            raise ValueError(f"the tensors have {heads} heads, and the shard {len(shard.heads)}")
        self._groups = len(shard.groups)
        # Each is now [block][group][kv][head][token][dim], and still the engine's memory.
        grouped = (torch.unflatten(view, 2, (self._groups, -1)) for view in views)
        self._layers = [view.transpose(1, 2) for view in grouped]
        slot_shape = (len(layers), *self._layers[0].shape[2:])
        self.block_bytes = int(np.prod(slot_shape)) * self._dtype.itemsize

        fitting = parse_size(batch_bytes) // (self._groups * self.block_bytes)
        shape = (min(max(fitting, 1), self._num_pages), self._groups, *slot_shape)
        self._batch = self._host_batch = self._layers[0].new_empty(shape)
        is_cuda = self._device.type == "cuda"
        if self._device.type != "cpu":
            self._host_batch = torch.empty_like(self._batch, device="cpu", pin_memory=is_cuda)
        self._rows = self._host_batch.numpy().view(np.uint8).reshape(-1, self.block_bytes)
        self._stream: torch.cuda.Stream | None = None
        if is_cuda:
            self._stream = torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
        self._lock = threading.Lock()  # There is one batch.

    def model(self, name: str, **fields: str) -> Model:
        """The identity to give the `Tier`. It is the same for every layout and every rank."""
        _, _, layers, kv, heads_per_group, tokens, dim = self._batch.shape
        geometry = {
            "dtype": str(self._dtype).removeprefix("torch."),
            "kv_planes": str(layers * kv),
            "kv_heads": str(self.shard.kv_heads),
            "heads_per_group": str(heads_per_group),
            "head_dim": str(dim),
        }
        return Model(name, self.block_bytes, tokens, fields | geometry)

    def gather(
        self,
        tier: Tier,
        keys: Sequence[bytes],
        block_table: BlockTable,
        start: int = 0,
        offer: Offer | None = None,
    ) -> int:
        """Store `keys[start:]`, where `keys[i]` is the engine's block `block_table[i]`.

        Returns how many of them, from the first, fit. With `offer`, all of `keys` that are in the
        pool join it before they can be evicted. The engine may then reuse its blocks.
        """
        pages, slot_keys = self._pages(tier, keys, block_table, start), self.shard.keys(keys)
        with tier.reserve(slot_keys, start * self._groups) as reservation, self._side_stream():
            slots = np.array(reservation.slots, np.int64)
            blocks, groups = np.divmod(np.array(reservation.indexes, np.int64), self._groups)
            # Blocks that the pool has are skipped, but a block may lack only some of its groups.
            wanted, positions = np.unique(blocks, return_inverse=True)
            for first in range(0, len(wanted), len(self._batch)):
                self._read(pages[wanted[first : first + len(self._batch)]])
                span = slice(*np.searchsorted(positions, [first, first + len(self._batch)]))
                rows = (positions[span] - first) * self._groups + groups[span]
                has_gaps = rows[-1] >= len(rows)
                tier.memory[slots[span]] = self._rows[rows if has_gaps else slice(len(rows))]
            reservation.commit()
            if offer:
                offer.add(slot_keys)
        return reservation.stored // self._groups

    def scatter(
        self, tier: Tier, keys: Sequence[bytes], block_table: BlockTable, start: int = 0
    ) -> int:
        """Copy the leading blocks of `keys[start:]` into the engine's. Returns how many."""
        pages = self._pages(tier, keys, block_table, start)[start:]
        if len(np.unique(pages)) < len(pages):
            raise ValueError("the block table names a block twice")
        with tier.get(self.shard.keys(keys[start:])) as held, self._side_stream():
            count = len(held) // self._groups
            for first in range(0, count, len(self._batch)):
                stop = min(first + len(self._batch), count)
                slots = held.slots[first * self._groups : stop * self._groups]
                # The slots are the pool's own. The default mode would copy everything twice.
                np.take(tier.memory, slots, axis=0, out=self._rows[: len(slots)], mode="clip")
                self._write(pages[first:stop])
        return count

    # Both copies between host and device return when the host's buffer is free for other use.

    def _read(self, pages: NDArray[np.int64]) -> None:
        index, batch = torch.from_numpy(pages).to(self._device), self._batch[: len(pages)]
        for number, layer in enumerate(self._layers):
            batch[:, :, number] = layer[index]
        if self._host_batch is not self._batch:
            self._host_batch[: len(pages)].copy_(batch)

    def _write(self, pages: NDArray[np.int64]) -> None:
        index, batch = torch.from_numpy(pages).to(self._device), self._batch[: len(pages)]
        if self._host_batch is not self._batch:
            batch.copy_(self._host_batch[: len(pages)])
        for number, layer in enumerate(self._layers):
            layer[index] = batch[:, :, number]

    @contextmanager
    def _side_stream(self) -> Iterator[None]:
        # Engines make their caches in inference mode, and only there can those be written.
        with self._lock, torch.inference_mode():
            if self._stream is None:
                yield
                return
            engine = torch.cuda.current_stream(self._device)
            self._stream.wait_stream(engine)
            try:
                with torch.cuda.stream(self._stream):
                    yield
            finally:
                engine.wait_stream(self._stream)

    def _pages(
        self, tier: Tier, keys: Sequence[bytes], block_table: BlockTable, start: int
    ) -> NDArray[np.int64]:
        """Check a request, and return the engine's block for each key."""
        if tier.layout.block_bytes != self.block_bytes:
            raise ValueError(
                f"the tier's blocks have {tier.layout.block_bytes} bytes, not {self.block_bytes}: "
                "make it from Staging.model"
            )
        if not 0 <= start <= len(keys):
            raise ValueError(f"start is {start}, but there are {len(keys)} keys")
        table = block_table if isinstance(block_table, Sequence) else block_table.tolist()
        pages = np.asarray(table)
        if pages.ndim != 1 or (pages.size and pages.dtype.kind != "i"):
            raise ValueError("a block table is one row of integers")
        if len(pages) < len(keys):
            raise ValueError(f"the block table has {len(pages)} entries for {len(keys)} keys")
        for page in pages[start : len(keys)].tolist():
            if not 0 <= page < self._num_pages:
                raise ValueError(f"block {page} is outside the engine's {self._num_pages}")
        return pages[: len(keys)].astype(np.int64)


def _checked_layers(layers: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    layers = list(layers)
    if not layers or not layers[0].numel():
        raise ValueError("there is no KV to stage: the layers are empty")
    kinds = [f"{tuple(layer.shape)} {layer.dtype} on {layer.device}" for layer in layers]
    for number, kind in enumerate(kinds):
        if kind != kinds[0]:
            raise ValueError(f"layer {number} is {kind}, but layer 0 is {kinds[0]}")
    if layers[0].dtype.itemsize not in _INTEGERS:
        raise ValueError(f"{layers[0].dtype} cannot be staged")
    return layers


def _in_slot_order(layer: torch.Tensor, layout: str) -> torch.Tensor:
    """A view of `layer` as integers, with all of `_AXES`, in that order."""
    names = layout.split()
    absent = [name for name in ("kv", "head") if name not in names]
    if sorted(names + absent) != sorted(_AXES):
        raise ValueError(
            f"a layout names block, token, dim and perhaps kv and head, once each, not {layout!r}"
        )
    if layer.ndim != len(names):
        raise ValueError(f"a tensor of shape {tuple(layer.shape)} cannot be {layout!r}")
    view = layer.detach().view(_INTEGERS[layer.dtype.itemsize])
    for name in absent:
        view = view.unsqueeze(-1)
        names.append(name)
    return view.permute([names.index(name) for name in _AXES])
