"""A node's disk: one budget, one writer and one state of health, for blocks of every size.

It is only a cache, so no trouble of its own stops the node. It is left out of use for a while, and
comes back when a write works again. On a volume that is full, it makes do with the room it has.
"""

import errno
import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from p2p import Layout
from p2p.interface import DiskStatus, Promise, Workers, logger
from tiering.store.disk.files import BlockFiles, is_in_place
from tiering.store.disk.folder import Folder
from tiering.store.disk.store import DiskBlocks
from tiering.store.pool import Pool
from tiering.store.worth import Worth

REST_S = 30.0  # After trouble. A full or failing disk is not tried for every block.
SLOW_WRITE_S = 10.0  # For 16 MiB. The kernel holds a writer back for seconds when it is behind.
USABLE_SHARE = 0.8  # Of what a full volume still has free, since records take room too.
CLOSE_S = 10.0  # For the blocks that are still unwritten. It leaves time within a grace of 30 s.


class Disk:
    def __init__(self, path: str, capacity: int) -> None:
        """It changes no file until it is opened."""
        self.path, self.capacity, self._folder = path, capacity, Folder(path)
        self.found = self.models = self._folder.found  # The node replaces `models` whole.
        self.by_size: dict[int, DiskBlocks] = {}  # This is replaced whole too.
        self.writer, self.worth = Workers("disk-writer"), Worth(capacity)
        self.is_full, self.times_lost, self._is_open = False, 0, False
        self._room, self._full_until = capacity, -math.inf  # The first holds until the second.
        self._trouble, self._rest_until, self._writing_since = "", -math.inf, math.inf

    def open(self) -> None:
        """Read what it holds, once each size that it was `found` to have has been added."""
        self._is_open = True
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
        return self.room - sum(blocks.stored_bytes for blocks in self.by_size.values())

    @property
    def room(self) -> int:
        return self._room if time.monotonic() < self._full_until else self.capacity

    def status(self, block_bytes: int) -> DiskStatus:
        """Its unused room is counted in blocks of this size."""
        stored = sum(blocks.table.count().stored for blocks in self.by_size.values())
        slots = stored + (block_bytes and max(self.unused_bytes, 0) // block_bytes)
        unwritten = sum(blocks.unwritten for blocks in self.by_size.values())
        return DiskStatus(
            slots, stored, unwritten, self.trouble, None, self.is_full, self.times_lost
        )

    # Its health

    @property
    def trouble(self) -> str:
        if not self._trouble and time.monotonic() > self._writing_since + SLOW_WRITE_S:
            self.fail(f"a write has taken over {SLOW_WRITE_S:g} s")
        return self._trouble

    @property
    def is_readable(self) -> bool:
        return not self.trouble or self.is_full

    @property
    def is_resting(self) -> bool:
        return bool(self.trouble) and time.monotonic() < self._rest_until

    def fail(self, trouble: str, is_full: bool = False) -> None:
        if not (self._trouble or is_full):
            logger.warning("going on without the disk at %s: %s", self.path, trouble)
        self._trouble, self._rest_until, self.is_full = trouble, time.monotonic() + REST_S, is_full

    def has_written(self) -> None:
        self.is_full = time.monotonic() < self._full_until
        if self._trouble and not self.is_resting:
            self._trouble = ""
            logger.info("the disk at %s is in use again", self.path)
            for blocks in self.by_size.values():
                self.writer.put(blocks.catch_up)

    # From any thread

    def later(self, step: Callable[[], object]) -> None:
        self.writer.put(partial(self.attempt, step))

    def look_over(self) -> None:
        """So that an idle node notices lost files, and erases what it owes."""
        if not len(self.writer):
            for blocks in self.by_size.values():
                self.later(blocks.erase)

    def flush(self, timeout_s: float, is_durable: bool = True, stores: bool = True) -> bool:
        """Whether the files now have all that was forgotten or used, and with `stores`, stored."""
        done: Promise[bool] = Promise()

        def finish() -> None:
            results = [blocks.flush(is_durable, stores) for blocks in self.by_size.values()]
            done.set(self.attempt(lambda: None) and all(results))

        self.writer.put(finish)
        with suppress(TimeoutError):
            return done.wait(timeout_s)
        return False

    def close(self, is_being_read: bool) -> None:
        """Files that are still in use stay open, and so locked."""
        if self._is_open:  # Until then `models` may lack some, whose blocks a write would lose.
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
            self._notice_loss()
            self._folder.state(models := self.models)
            if unread := [blocks for blocks in self.by_size.values() if not blocks.is_read]:
                self._writing_since = math.inf  # A large disk takes long to read, and is not slow.
                self._open(unread, models)
                self._writing_since = time.monotonic()
            step()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._make_do(error)
            else:
                self.fail(error.strerror or str(error))
            return False
        finally:
            self._writing_since = math.inf
        return True

    def make_room(self, own: DiskBlocks | None, wanted_bytes: int, worth: float) -> float:
        """Evict the least valuable blocks of any size. Returns how many bytes may be written."""
        sizes, others = self.by_size.values(), [b for b in self.by_size.values() if b is not own]
        is_alone = not any(other.stored_bytes for other in others)
        if own and is_alone and own.table.num_slots * own.table.block_bytes <= self.room:
            return math.inf  # Its table evicts as it takes slots.
        while (lacking := wanted_bytes - self.unused_bytes) > 0:
            if not min(sizes, key=lambda blocks: blocks.table.least_value()).evict(lacking, worth):
                break
        for other in others:
            other.erase()
        return self.unused_bytes

    def _open(self, unread: list[DiskBlocks], models: Sequence[Layout]) -> None:
        ids = {layout.id for layout in models}
        for blocks in unread:
            blocks.open(ids)
            if self.times_lost:
                self.writer.put(blocks.catch_up)
        self.make_room(None, 0, math.inf)  # Its capacity may have been cut.

    def _make_do(self, error: OSError) -> None:
        """Take no more room for a while. If even that fails, only read."""
        if not self.is_full:
            logger.warning("the volume of the disk at %s is full: %s", self.path, error.strerror)
        if time.monotonic() < self._full_until or not all(b.is_read for b in self.by_size.values()):
            self.fail(str(error.strerror), is_full=True)
            return
        free_bytes = 0
        if error.errno == errno.ENOSPC:  # A quota does not show in these figures.
            with suppress(OSError):
                volume = os.fstatvfs(self._folder.fd)
                free_bytes = int(volume.f_bavail * volume.f_frsize * USABLE_SHARE)
        self._room = self.capacity - max(self.unused_bytes - free_bytes, 0)
        self.is_full, self._full_until = True, time.monotonic() + REST_S

    def _notice_loss(self) -> None:
        """Files that have been deleted or replaced would go on working, until a restart."""
        has_moved, sizes = not is_in_place(self._folder.fd, self.path), self.by_size.values()
        lost = [b for b in sizes if b.files.is_open and (has_moved or not b.files.are_in_place())]
        if any(blocks.is_read for blocks in lost):
            self.times_lost += 1
            logger.warning("the files of the disk at %s were deleted or replaced", self.path)
        if not all([blocks.close() for blocks in lost]):  # noqa: C419  Each must be asked.
            raise OSError("its files were deleted or replaced")
        if has_moved:
            try:
                gone, self._folder = self._folder, Folder(self.path)
            except ValueError as error:
                raise OSError(str(error)) from None
            gone.close()
            for size, blocks in self.by_size.items():
                blocks.files = BlockFiles(self._folder.fd, size)
