"""Which weights a server's KV comes from, when they can change in place.

SGLang tells a back end nothing of an update, and its flush leaves storage alone. So this watches
the scheduler's own methods. Blocks are stored and found under the weight version, and only while
that version is known to describe both the weights and all the KV that SGLang holds.
"""

import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any
from weakref import WeakSet

from sglang.srt.runtime_context import get_context

from p2p.interface import logger, printable


class Weights:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: str = get_context().config_leaf("weight_version")
        self._is_named = True  # No update has begun since that version was set.
        self._is_updating = False
        self._has_kv = False  # SGLang may have computed or loaded some since its last flush.
        self._is_stale = False  # Some of that may be from other weights.
        self._said: str | None = self._latest
        _watch_sglang()
        _watchers.add(self)

    def use(self) -> str | None:
        """Call before KV is computed, stored or loaded. Returns its version, if that is known."""
        with self._lock:
            self._has_kv = True
            is_known = self._is_named and not (self._is_updating or self._is_stale)
            version = self._latest if is_known else None
            if version != self._said:
                self._said = version
                _announce(version)
            return version

    def begin_update(self) -> None:
        with self._lock:
            self._is_named, self._is_updating = False, True

    def end_update(self) -> None:
        """Even one that failed may have changed some weights."""
        with self._lock:
            self._is_updating = False
            self._is_stale |= self._has_kv

    def read_version(self) -> None:
        with self._lock:
            if (version := get_context().config_leaf("weight_version")) != self._latest:
                self._latest, self._is_named = version, True
                self._is_stale |= self._has_kv

    def flushed(self) -> None:
        with self._lock:
            self._has_kv = self._is_stale = False


_watchers: WeakSet[Weights] = WeakSet()


def _announce(version: str | None) -> None:
    if version is None:
        logger.warning(
            "the weights may have changed, so kvpeer stores and loads nothing until they have a "
            "new weight_version and the cache has been flushed"
        )
    else:
        logger.info("kvpeer shares the blocks of weight version '%s'", printable(str(version)))


@cache
def _watch_sglang() -> None:
    """SGLang's own registry of hooks only logs one that it cannot apply, which would be unsafe."""
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.scheduler_components.weight_updater import (
        SchedulerWeightUpdaterManager,
    )
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
    from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater

    _wrap(Scheduler, "run_batch", before=Weights.use)
    _wrap(Scheduler, "record_weight_version_change", after=Weights.read_version)
    _wrap(UnifiedRadixCache, "reset", after=Weights.flushed)
    for whole_update in ("update_weights_from_disk", "update_weights_from_ipc"):
        _wrap(WeightUpdater, whole_update, Weights.begin_update, Weights.end_update)
    # SGLang takes every other kind of update only between these two.
    _wrap(WeightUpdater, "begin_weight_update", before=Weights.begin_update)
    _wrap(WeightUpdater, "end_weight_update", after=Weights.end_update)
    _wrap(
        SchedulerWeightUpdaterManager,
        "release_memory_occupation",
        Weights.begin_update,
        Weights.end_update,
        when=_discards_weights,
    )


def _discards_weights(manager: object, recv_req: Any) -> bool:
    is_released = not recv_req.tags or "weights" in recv_req.tags
    return is_released and not get_context().config_leaf("enable_weights_cpu_backup")


def _wrap(
    owner: type,
    name: str,
    before: Callable[[Weights], object] | None = None,
    after: Callable[[Weights], object] | None = None,
    when: Callable[..., bool] | None = None,
) -> None:
    method = getattr(owner, name)

    @wraps(method)
    def watched(*arguments: object, **options: object) -> object:
        watchers = list(_watchers) if when is None or when(*arguments, **options) else []
        for weights in watchers if before else ():
            before(weights)  # type: ignore[misc]
        try:
            return method(*arguments, **options)
        finally:
            for weights in watchers if after else ():
                after(weights)  # type: ignore[misc]

    setattr(owner, name, watched)
