"""A second process on this machine, which writes into the doctor's pool."""

import itertools
import math
import mmap
import threading
import time

from p2p import Settings
from p2p.parts import open_nixl
from transports import Endpoint, Outcome, Write

NUM_BLOCKS = 8
BLOCK_BYTES = 1 << 20
FILL = b"\x01"


class Writer:
    def __init__(self, settings: Settings) -> None:
        pool = mmap.mmap(-1, NUM_BLOCKS * BLOCK_BYTES)
        pool.write(FILL * len(pool))
        self._timeout_s = settings.load_timeout_s
        self._ids = itertools.count()
        self._has_news = threading.Event()
        self._transport = open_nixl(memoryview(pool), BLOCK_BYTES, settings)
        self._transport.start(self._has_news.set)
        self._writes_left = math.inf

    def write(self, target: Endpoint) -> str:
        """Write every block. Returns what went wrong, if anything did."""
        write = Write(next(self._ids), target, range(NUM_BLOCKS), range(NUM_BLOCKS))
        self._transport.submit(write)
        give_up_at = time.monotonic() + self._timeout_s
        while self._has_news.wait(max(0, give_up_at - time.monotonic())):
            self._has_news.clear()
            for completion in self._transport.poll():
                if completion.write_id == write.id and completion.outcome.is_ending:
                    is_done = completion.outcome is Outcome.DONE
                    return "" if is_done else completion.detail or "it failed"
        return f"it did not end in {self._timeout_s:g} s"

    def start_flood(self, target: Endpoint) -> None:
        """Write over and over, so that a freeze falls inside a write."""
        self._flooder = threading.Thread(target=self._flood, args=[target], daemon=True)
        self._flooder.start()

    def finish_flood(self) -> None:
        """Return once a write has failed, or a whole new one has been made."""
        self._writes_left = 2
        self._flooder.join()

    def _flood(self, target: Endpoint) -> None:
        while self._writes_left > 0 and not self.write(target):
            self._writes_left -= 1
