"""Storing blocks that were stored before, from a file or a peer, each with its own value."""

import time
from collections.abc import Sequence
from functools import partial
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from p2p import Reason
from p2p.interface import AdminReply, Entry, Fill
from tiering.node.model import ModelCache
from tiering.node.peering import RESET_TIMEOUT_S
from tiering.results import LoadResult
from tiering.store.disk.disk import Disk

# A copy to the disk passes through this share of the pool, whose own blocks are on the disk too.
PASSAGE_SHARE = 1 / 16


def put(model: ModelCache, blocks: Sequence[tuple[Entry, NDArray[np.uint8]]]) -> None:
    pool, oldest = model.pool, model.pool.oldest
    lease = pool.lease(False, model.id)
    try:
        found = zip(blocks, pool.pin(lease, [entry.key for entry, _ in blocks]), strict=True)
        fresh = {
            e.key: (e, block) for (e, block), at in found if at is None and e.computed_at >= oldest
        }
        slot_of = dict(zip(fresh, pool.take(lease, len(fresh)), strict=False))
        for key, slot in slot_of.items():
            pool.memory[slot] = fresh[key][1]
        stored = [fresh[key][0] for key in slot_of]
        pool.describe(slots := [*slot_of.values()], stored)
        pool.commit(lease, [*slot_of], [entry.parent for entry in stored], slots)
    finally:
        pool.release(lease)


def fill(model: ModelCache, disk: Disk | None, request: Fill) -> AdminReply:
    reply, entries = AdminReply(""), request.entries
    model.storage.revalue(entries)
    give_up_at = time.monotonic() + request.timeout_s
    while request.timeout_s and reply.held < len(entries) and not reply.reason:
        left_s = max(give_up_at - time.monotonic(), 0)
        _bring(model, disk, entries[reply.held :], request.source, left_s, reply)
    return reply


def room_on(disk: Disk | None) -> int:
    return max(disk.unused_bytes, 0) if disk and not disk.trouble else 0


def _bring(
    model: ModelCache,
    disk: Disk | None,
    entries: Sequence[Entry],
    peer: str,
    left_s: float,
    reply: AdminReply,
) -> None:
    """Load some from the front of `entries`, and add to `reply` how that went."""
    pool, limit = model.pool, model.peering.context.settings.max_load_blocks
    entries, passes = entries[: min(pool.num_slots, limit)], False
    if disk and pool.unused() < len(entries) and room_on(disk) >= pool.block_bytes:
        passes = disk.flush(left_s, is_durable=False)
        room = max(pool.unused(), int(pool.num_slots * PASSAGE_SHARE), 1)
        entries = entries[: min(room, room_on(disk) // pool.block_bytes)] if passes else entries
    keys = [entry.key for entry in entries]
    on_disk = model.storage.disk.holds(keys) if model.storage.disk else [False] * len(keys)
    wanted = list(compress(range(len(keys)), (not is_held for is_held in on_disk)))
    job = model.new_copy([entries[at] for at in wanted], peer, left_s, spares_newer=not passes)
    model.peering.driver.call(job.let_go, partial(model.start, job))
    try:
        result = job.result.wait(left_s + RESET_TIMEOUT_S)
    except TimeoutError:  # Its driver has stopped.
        result = LoadResult(len(wanted), 0, 0, 0.0, Reason.CANCELLED)
    reply.held += [*wanted, len(keys)][result.usable]
    reply.fetched += result.fetched
    if result.reason is not Reason.COMPLETE:
        reply.reason, reply.detail = result.reason, result.detail
