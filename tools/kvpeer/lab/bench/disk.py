"""The disk: loads against a plain read of the same bytes, and a restart with many blocks.

A plain read is one thread that reads the same file in order, and checks nothing while it is timed.
"""

import os
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

from kvpeer import contents
from kvpeer.child import Child
from kvpeer.console import Failure
from kvpeer.lab.bench.results import Options, Row, describe, take_turns, timings
from kvpeer.lab.bench.tiers import Puller
from tiering import Layout, Tier
from tiering.node.local import LocalClient
from tiering.store.disk.files import BLOCKS, RECORDS

SHAPES = {32 << 10: [64, 8192], 2 << 20: [512]}
READ_BYTES = 8 << 20  # As in one of kvpeer's reads.
FLUSH_S = 600.0
SMALL_BLOCK_BYTES, BYTES_FOR_EACH = 64, 1024  # `--largest` of 1 GiB gives 1,048,576 of them.
PROMPT_BLOCKS = 128


def run(options: Options) -> Iterator[Row]:
    for block_bytes, counts in options.counts(SHAPES).items():
        for count in counts:
            with TemporaryDirectory() as folder:
                yield from _loads(options, Path(folder), count, block_bytes)
    with TemporaryDirectory() as folder:
        yield from _restart(options, Path(folder), options.most_bytes // BYTES_FOR_EACH)


def _loads(options: Options, folder: Path, count: int, block_bytes: int) -> Iterator[Row]:
    keys, size = contents.keys_of(count), count * block_bytes
    with closing(Puller(count, block_bytes, {"disk": folder, "disk_capacity": size})) as puller:
        tier, client = puller.tier, cast(LocalClient, puller.tier.client)
        path = folder / f"{BLOCKS}-{block_bytes}"
        contents.put(tier, keys)
        client.node.flush(FLUSH_S)

        def prepare(is_cached: bool) -> None:
            client.pool.clear()
            if not is_cached:
                _drop_from_page_cache(path)

        def plain(is_cached: bool) -> float:
            prepare(is_cached)
            memory, started_at = client.pool.bytes, time.perf_counter()
            with path.open("rb", buffering=0) as file:
                for start in range(0, size, READ_BYTES):
                    file.readinto(memory[start : start + READ_BYTES])
            seconds = time.perf_counter() - started_at
            contents.check_and_spoil(tier.memory, range(count))
            return seconds

        def load(is_cached: bool) -> float:
            prepare(is_cached)
            seconds = puller.load([], count)
            with tier.get(keys) as blocks:
                contents.check_and_spoil(tier.memory, blocks.slots)
            return seconds

        for is_cached, where in [(False, "the device"), (True, "the page cache")]:
            contestants = {
                "plain read": partial(plain, is_cached),
                "kvpeer": partial(load, is_cached),
            }
            case = f"{describe(count, block_bytes)} from {where}"
            seconds = take_turns(contestants, options.repeats, warm_ups=1)
            yield from timings("disk", case, seconds, "plain read", size)


class Restarted:
    """Runs in a child, so that it starts with nothing in memory."""

    def open(self, folder: Path, count: int) -> float:
        started_at = time.perf_counter()
        with _open(folder, count) as tier:
            seconds = time.perf_counter() - started_at
            disk, last = tier.status().disk, contents.keys_of(count)[-1:]
            if not disk or disk.stored != count or not tier.load(last).result().from_disk:
                raise Failure(f"a restart did not find its {count} blocks")
        return seconds


def _restart(options: Options, folder: Path, count: int) -> Iterator[Row]:
    keys = contents.keys_of(count)
    with _open(folder, count) as tier:
        for start in range(0, count, PROMPT_BLOCKS):
            with tier.reserve(keys[start : start + PROMPT_BLOCKS]):
                pass
            if start % (tier.num_slots // 2) == 0:
                cast(LocalClient, tier.client).node.flush(FLUSH_S, is_durable=False)

    def restart() -> float:
        _drop_from_page_cache(folder / f"{RECORDS}-{SMALL_BLOCK_BYTES}")
        with Child(Restarted) as child:
            return float(child.call("open", folder, count))

    seconds = take_turns({"ready": restart}, min(options.repeats, 3), warm_ups=0)
    yield from timings("disk", f"a restart with {count:,} blocks", seconds)


def _open(folder: Path, count: int) -> Tier:
    layout, capacity = Layout(SMALL_BLOCK_BYTES), 256 * PROMPT_BLOCKS * SMALL_BLOCK_BYTES
    return Tier(layout, capacity, disk=folder, disk_capacity=count * SMALL_BLOCK_BYTES)


def _drop_from_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
