"""What SGLang gained from the back end.

A lookup counts the pages that nobody holds, and a get counts the rest. So pages that were loaded
for a get that never came count for nothing. Every rank sees the same pages, and one counts them.
"""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable
from functools import partial

from sglang.srt.mem_cache.hicache_storage import STORAGE_BATCH_SIZE

from tiering.loading.gain import Reuse
from tiering.node.load import Load
from tiering.results import LoadResult

MAX_AWAITED = 65_536  # Pages that wait for a get. An older one counts as found in the pool.


class Gains:
    def __init__(self, record: Callable[[Reuse], None], page_size: int) -> None:
        self._record, self._page_size = record, page_size
        self._lock = threading.Lock()  # Lookups and gets have a thread each.
        self._brought_by: OrderedDict[bytes, Load] = OrderedDict()
        self._prompt_goes_on = False

    def looked_up(self, asked: int, found: int, has_prefix: bool) -> None:
        """With `has_prefix`, SGLang itself holds the pages before these."""
        is_hit = None if self._prompt_goes_on else bool(found or has_prefix)
        self._prompt_goes_on = found == STORAGE_BATCH_SIZE
        self._record(Reuse(asked - found, 0, 0, 0, self._page_size, 0.0, is_hit))

    def loading(self, keys: list[bytes], load: Load) -> None:
        with self._lock:
            for key in keys:
                self._brought_by.setdefault(key, load)
            while len(self._brought_by) > MAX_AWAITED:
                self._brought_by.popitem(last=False)

    def got(self, asked: int, keys: list[bytes]) -> None:
        with self._lock:
            loads = Counter(self._brought_by.pop(key, None) for key in keys)
        self._record(Reuse(asked, loads[None], 0, 0, self._page_size, 0.0))
        for load, count in loads.items():
            if load:  # Its blocks can be read a moment before it says where they came from.
                load.add_done_callback(partial(self._brought, count))

    def _brought(self, count: int, result: LoadResult) -> None:
        disk = min(result.from_disk, count)
        self._record(Reuse(0, 0, disk, count - disk, self._page_size, result.seconds))
