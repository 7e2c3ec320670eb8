"""A node's disk: one budget, one writer and one state of health, for blocks of every size.

It is only a cache, so no trouble of its own stops the node. It is left out of use for a while, and
comes back when a write works again.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from p2p import Layout
from p2p.interface import DiskStatus, Promise, Workers, logger
from tiering.store.disk.files import BlockFiles
from tiering.store.disk.folder import Folder
from tiering.store.disk.store import DiskBlocks
from tiering.store.pool import Pool

REST_S = 30.0  # After trouble. A full or failing disk is not tried for every block.
SLOW_WRITE_S = 10.0  # For 16 MiB. The kernel holds a writer back for seconds when it is behind.
CLOSE_S = 10.0  # For the blocks that are still unwritten. It leaves time within a grace of 30 s.


class Disk:
    def __init__(self, path: str, capacity: int) -> None:
        """It changes no file until it is opened."""
        self.path, self.capacity, self._folder = path, capacity, Folder(path)
        self.found = self.models = self._folder.found  # The node replaces `models` whole.
        self.by_size: dict[int, DiskBlocks] = {}  # This is replaced whole too.
        self.writer = Workers("disk-writer")
        self._trouble, self._rest_until, self._writing_since = "", -math.inf, math.inf

    def open(self) -> None:
        """Read what it holds, once each size that it was `found` to have has been added."""
        self.attempt(lambda: None)

    def add(self, pool: Pool) -> DiskBlocks:
        blocks = DiskBlocks(self, pool, BlockFiles(self._folder.fd, pool.block_bytes))
        self.by_size = {**self.by_size, pool.block_bytes: blocks}
        return blocks

    def remove(self, blocks: DiskBlocks) -> None:
        self.writer.put(blocks.delete)  # First, or it could delete the files of a successor.
        self.by_size = {size: kept for size, kept in self.by_size.items() if kept is not blocks}

    @property
    def unused_bytes(self) -> int:
        return self.capacity - sum(blocks.stored_bytes for blocks in self.by_size.values())

    def status(self, block_bytes: int) -> DiskStatus:
        """Its unused room is counted in blocks of this size."""
        stored = sum(blocks.table.count().stored for blocks in self.by_size.values())
        slots = stored + (block_bytes and max(self.unused_bytes, 0) // block_bytes)
        unwritten = sum(blocks.unwritten for blocks in self.by_size.values())
        return DiskStatus(slots, stored, unwritten, self.trouble)

    # Its health

    @property
    def trouble(self) -> str:
        if not self._trouble and time.monotonic() > self._writing_since + SLOW_WRITE_S:
            self.fail(f"a write has taken over {SLOW_WRITE_S:g} s")
        return self._trouble

    @property
    def is_resting(self) -> bool:
        return bool(self.trouble) and time.monotonic() < self._rest_until

    def fail(self, trouble: str) -> None:
        if not self._trouble:
            logger.warning("going on without the disk at %s: %s", self.path, trouble)
        self._trouble, self._rest_until = trouble, time.monotonic() + REST_S

    def has_written(self) -> None:
        if self._trouble and not self.is_resting:
            self._trouble = ""
            logger.info("the disk at %s is in use again", self.path)
            for blocks in self.by_size.values():
                self.writer.put(blocks.catch_up)

    # From any thread

    def later(self, step: Callable[[], object]) -> None:
        self.writer.put(partial(self.attempt, step))

    def flush(self, timeout_s: float, is_durable: bool = True, stores: bool = True) -> bool:
        """Whether the files now have all that was forgotten or used, and with `stores`, stored."""
        done: Promise[bool] = Promise()

        def finish() -> None:
            results = [blocks.flush(is_durable, stores) for blocks in self.by_size.values()]
            done.keep(self.attempt(lambda: None) and all(results))

        self.writer.put(finish)
        with suppress(TimeoutError):
            return done.wait(timeout_s)
        return False

    def close(self, is_being_read: bool) -> None:
        """Files that are still in use stay open, and so locked."""
        self.flush(timeout_s=0)
        if not self.writer.close(CLOSE_S):
            self.fail(f"{self.status(0).unwritten} blocks were not written in {CLOSE_S:g} s")
        elif not is_being_read:
            self.release()

    def release(self) -> None:
        for blocks in self.by_size.values():
            blocks.files.close()
        self._folder.close()

    # On the writer's thread, or before that has any work

    def attempt(self, step: Callable[[], object]) -> bool:
        try:
            self._writing_since = time.monotonic()
            self._folder.state(models := self.models)
            if unread := [blocks for blocks in self.by_size.values() if not blocks.files.is_open]:
                self._writing_since = math.inf  # A large disk takes long to read, and is not slow.
                self._open(unread, models)
                self._writing_since = time.monotonic()
            step()
        except OSError as error:
            self.fail(error.strerror or str(error))
            return False
        finally:
            self._writing_since = math.inf
        return True

    def make_room(self, own: DiskBlocks | None, wanted_bytes: int, worth: float) -> float:
        """Evict the least valuable blocks of any size. Returns how many bytes may be written."""
        sizes = list(self.by_size.values())
        if own and not any(other.stored_bytes for other in sizes if other is not own):
            return math.inf  # Its table evicts as it takes slots, which saves punching holes.
        while (lacking := wanted_bytes - self.unused_bytes) > 0:
            if not min(sizes, key=lambda blocks: blocks.table.least_value()).evict(lacking, worth):
                break
        return self.unused_bytes

    def _open(self, unread: list[DiskBlocks], models: Sequence[Layout]) -> None:
        ids = {layout.id for layout in models}
        for blocks in unread:
            blocks.open(ids)
        self.make_room(None, 0, math.inf)  # Its capacity may have been cut.
