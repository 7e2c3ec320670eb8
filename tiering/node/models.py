"""The models that a node holds. One comes with its first user, and goes with its last block."""

import math
import threading
from collections.abc import Callable, Sequence
from functools import partial

from p2p import Layout, Settings
from p2p.interface import Timer, Workers, logger
from tiering.node.handoffs import Waiting
from tiering.node.model import ModelCache
from tiering.node.peering import Peering
from tiering.store.disk.disk import Disk
from tiering.store.disk.source import DiskSource
from tiering.store.pool import Pool
from tiering.store.slots import KeysListener
from tiering.store.storage import Storage

UPKEEP_S = 5.0
SWEEP_S = 0.2  # Evictions come in bursts, and one look at the unused models does for each.


def upkeep_s(settings: Settings) -> float:
    """How often a node looks for old blocks, and at its disk. Blocks expire two of these early."""
    return min((settings.max_age_s or math.inf) / 20, UPKEEP_S)


class Models:
    """Thread-safe. Its tables are replaced whole, so reading one needs no lock."""

    def __init__(
        self,
        peering: Peering,
        open_pool: Callable[[int], Pool],
        disk: Disk | None,
        reads: DiskSource | None,
    ) -> None:
        self._peering, self._open_pool, self._disk, self._reads = peering, open_pool, disk, reads
        self.by_id: dict[bytes, ModelCache] = {}  # The latest engine's comes first.
        self.by_size: dict[int, Storage] = {}
        self.waiting: Waiting = {}
        self.on_evicted: KeysListener = lambda keys: None
        self._summer = Workers("summer")
        self._rotten_before = 0  # In sizes that have gone.
        self._lock = threading.Lock()
        self._has_unused = self._is_due = False
        self._timer = Timer(peering.context.clock)

    @property
    def rotten(self) -> int:
        return self._rotten_before + sum(size.rotten for size in self.by_size.values())

    def hold(self, layout: Layout, is_engine: bool, is_served: bool = True) -> ModelCache:
        """It stays until `let_go`. Peers can reach it from the driver's next step."""
        with self._lock:
            model = self.by_id.get(layout.id) or self._open(layout)
            model.users += 1
            if is_engine:
                model.layout, model.engines = layout, model.engines + 1
                self.by_id = {model.id: model, **self.by_id}
                model.pool.models_in_use += model.engines == 1
                model.pool.shared.reserve_for(model.pool)
            self._state_on_disk()
            if is_served:
                self._peering.driver.call(
                    partial(self._peering.core.add_model, model.space, is_engine)
                )
        return model

    def let_go(self, model: ModelCache, is_engine: bool) -> None:
        with self._lock:
            model.users, model.engines = model.users - 1, model.engines - is_engine
            model.pool.models_in_use -= is_engine and not model.engines
            self._has_unused = True
        self._sweep_soon()

    def close(self) -> None:
        self._summer.close()

    # What each `Storage` tells

    def stored(self, keys: Sequence[bytes]) -> None:
        self._peering.discovery.stored(keys)

    def evicted(self, keys: Sequence[bytes]) -> None:
        self._peering.discovery.evicted(keys)
        self.on_evicted(keys)
        if self._has_unused:
            self._sweep_soon()

    def room_freed(self) -> None:
        for queue in list(self.waiting):
            queue.room_freed()

    # Under the lock

    def _open(self, layout: Layout) -> ModelCache:
        storage = self.by_size.get(layout.block_bytes) or self._open_size(layout.block_bytes)
        model = ModelCache(self._peering, layout, storage, self._reads, self.waiting)
        self.by_id = {**self.by_id, model.id: model}
        return model

    def _open_size(self, block_bytes: int) -> Storage:
        pool = self._open_pool(block_bytes)
        settings = self._peering.context.settings
        pool.keeps_sums = settings.verify
        pool.max_age_s = settings.max_age_s and settings.max_age_s - 2 * upkeep_s(settings)
        storage = Storage(pool, self._disk.add(pool) if self._disk else None, self._summer, self)
        pool.shared.add(pool)
        self.by_size = {**self.by_size, block_bytes: storage}
        return storage

    def _state_on_disk(self) -> None:
        if self._disk:
            self._disk.models = [model.layout for model in self.by_id.values()]

    # Letting models go

    def _sweep_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._peering.driver.call(partial(self._timer.set_in, SWEEP_S, self._sweep))

    def _sweep(self) -> None:
        self._is_due = False
        if not self._lock.acquire(blocking=False):  # Opening a size is too slow to wait for here.
            self._sweep_soon()
            return
        try:
            if not (self._drop_models() & self._drop_sizes()):
                self._sweep_soon()
        finally:
            self._lock.release()

    def _drop_models(self) -> bool:
        """False if one must wait for its loads to end."""
        unused = [model for model in self.by_id.values() if not model.users]
        empty = [model for model in unused if model.storage.is_known_to_lack(model.id)]
        loading = self._peering.loader.sources_in_use()
        gone = {model for model in empty if not (model.incoming or model.sources in loading)}
        self._has_unused = len(gone) < len(unused)
        for model in gone:
            logger.info("%s has no engine and no block left", model.layout.title)
            self._peering.core.remove_model(model.space)
        if gone:
            self.by_id = {id: model for id, model in self.by_id.items() if model not in gone}
            self._state_on_disk()
        return len(gone) == len(empty)

    def _drop_sizes(self) -> bool:
        """False if one must wait for its slots to come back."""
        needed = {model.layout.block_bytes for model in self.by_id.values()}
        for size, storage in self.by_size.items():
            if size not in needed and storage.pool.shared.remove(storage.pool):
                self.by_size = {at: kept for at, kept in self.by_size.items() if at != size}
                self._rotten_before += storage.rotten
                if self._disk and storage.disk:
                    self._disk.remove(storage.disk)
        return len(self.by_size) == len(needed)
