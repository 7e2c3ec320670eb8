"""A `VllmHost` that can freeze its server in the middle of a write, and see what lands later."""

import time

import numpy as np
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import init_none_hash
from vllm.v1.kv_offload.base import ReqContext, StoreTrigger

from kvpeer import contents
from kvpeer.lab.vllm_host import VllmHost
from tests.support.waiting import wait_until
from tests.vllm.ledger import Ledger, freeze

PAINT = np.uint64(0xEEEE_EEEE_EEEE_EEEE)  # A block of `contents` has this word once in 2**64.


class Host(VllmHost, Ledger):
    def __init__(self, tier, num_slots=16, block_bytes=4096, **options):
        init_none_hash(sha256)  # An earlier engine in this process may have had another seed.
        self.open_log()
        super().__init__(tier, num_slots, block_bytes, nixl_sleeps=True, **options)
        self.open_ledger()
        self._pull = None

    def begin(self, peer, count):
        self._pull = self.start(peer, count)

    def finish(self):
        """The length of the prefix that the request may use. Its bytes are checked."""
        usable = self._pull.usable.result(90)
        slots = [self._pull.slots[key] for key in self._pull.keys[:usable]]
        contents.check_and_spoil(self.memory, slots)
        return usable

    def try_pull(self, peer, count):
        wait_until(lambda: not self.slots_in_use())
        self.forget()
        self.begin(peer, count)
        return self.finish()

    def begin_and_freeze(self, peer, count, pid):
        """Stop the server once blocks begin to land. False if it had written half by then."""
        self.forget()
        self.paint()
        self.begin(peer, count)
        wait_until(lambda: self._slots_written() or self._pull.usable.done())
        freeze(pid)
        return 0 < self._slots_written() < count / 2

    def store(self, key, byte, is_promotion=False):
        """Fill a slot behind the tier's back, as the device or another tier does."""
        pool, context = self.manager.primary_tier, ReqContext("store")
        with self.manager.lock:
            if is_promotion:
                (slot,) = pool.prepare_write([key], context).store_spec.chunk_ids
            else:
                stored = pool.prepare_store([key], context, trigger=StoreTrigger.ON_COMPUTE)
                (slot,) = stored.store_spec.chunk_ids
            self.memory[slot] = byte
            pool.complete_write([key], context)
        return int(slot)

    def reset(self):
        """vLLM's cache reset, which calls `drain_jobs`. Returns the seconds that it took."""
        with self.manager.lock:
            started_at = time.monotonic()
            self.manager.reset_cache()
            self.manager.on_reset_flushed()
            return time.monotonic() - started_at

    def end_request(self):
        """As when its client hangs up."""
        with self.manager.lock:
            if self._pull in self._pulls:
                self._pulls.remove(self._pull)
                self.manager.on_request_finished(self._pull.context)

    def pool_files(self):
        return len(self.manager.primary_tier._mmap_region._segments)

    def paint(self):
        """Stand in for other prompts that fill the pool."""
        self.memory.view(np.uint64)[:] = PAINT

    def bytes_over_paint(self):
        return sum(8 * np.count_nonzero(row != PAINT) for row in self.memory.view(np.uint64))

    def close(self):
        self.close_ledger()
        super().close()

    def _slots_written(self):
        return np.count_nonzero(self.memory.view(np.uint64)[:, 0] != PAINT)
