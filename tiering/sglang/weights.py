"""Which weights and adapters a server's KV comes from, when they can change in place.

SGLang tells a back end nothing of them, and its flush leaves storage alone. So this wraps the
scheduler's own methods. Only this and `tenants.py` reach inside SGLang in that way.
"""

import secrets
import threading
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch.distributed
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig

from p2p.interface import logger
from tiering.identity.callers import held_by_a_caller
from tiering.identity.config import plain
from tiering.identity.tensors import Sum, sum_tensors, together
from tiering.identity.weights import Weights
from tiering.sglang import identity

# The calls that can change weights. SGLang takes every other kind only between the first two.
_UPDATES: dict[str, Callable[[Any], bool]] = {
    "begin_weight_update": lambda call: True,
    "end_weight_update": lambda call: True,
    "update_weights_from_disk": lambda call: True,
    "update_weights_from_ipc": lambda call: True,
    "check_weights": lambda call: call.action == "reset_tensors",
    "release_memory_occupation": lambda call: not call.tags or "weights" in call.tags,
    "resume_memory_occupation": lambda call: not call.tags or "weights" in call.tags,
}
# Of an adapter's config. The others say how it was trained, or where its base model was.
_ADAPTER_ENTRIES = ("r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")


class ServerWeights:
    """The scheduler's thread tells it of changes, and the storage threads ask it for a name."""

    def __init__(self, config: HiCacheStorageConfig, revision: str | None) -> None:
        from sglang.srt.managers.scheduler import Scheduler

        self._scheduler, self._config = held_by_a_caller(Scheduler), config
        self._lock = threading.RLock()
        self._live = self._sum()
        self._weights = Weights(self._live, identity.checkpoints(config), revision)
        self._is_updating = False
        self._has_kv = False  # SGLang may have computed or loaded some since its last flush.
        self._is_stale = False  # Some of that may be from other weights.
        self._adapters: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
        self._adapter_ids: dict[str, str] = {}  # By digest.
        _watch_sglang()
        _watchers.add(self)

    @property
    def name(self) -> str | None:
        with self._lock:
            return None if self._is_updating or self._is_stale else self._weights.name

    def use(self) -> str | None:
        """Call before KV is computed, stored or loaded. Returns its weights, if they are known."""
        with self._lock:
            self._has_kv = True
            return self.name

    def begin_update(self) -> None:
        with self._lock:
            self._is_updating = True

    def end_update(self) -> None:
        """Even one that failed may have changed some weights."""
        live = self._sum()
        with self._lock:
            self._weights.observe(live, was_updated=True)
            if live != self._live or live.unread:
                self._make_stale()
            self._live, self._is_updating = live, False

    def flushed(self) -> None:
        with self._lock:
            self._has_kv = self._is_stale = False

    def name_adapter(self, request: Any) -> None:
        """SGLang ends a request's namespace with an id that is random, or made from a path."""
        if request.lora_id:
            digest = request.kvpeer_adapter = self._digest_of(request.lora_id)
            if digest not in self._adapter_ids:
                loaded = self._runners()[0].lora_manager.loras
                self._adapter_ids = {d: id for d, id in self._adapter_ids.items() if id in loaded}
            self._adapter_ids[digest] = request.lora_id
            request.extra_key = request.extra_key.replace(request.lora_id, digest)

    def adapter_id(self, namespace: str) -> str:
        return self._adapter_ids.get(namespace[-32:], namespace)

    def running(self, batch: Any) -> None:
        self.use()
        for request in batch.reqs if self._adapter_ids else ():
            if request.lora_id and request.kvpeer_adapter != self._digest_of(request.lora_id):
                with self._lock:  # Its adapter was replaced while it waited or ran.
                    self._make_stale()

    def _make_stale(self) -> None:
        if self._has_kv and not self._is_stale:
            self._is_stale = True
            logger.warning(
                "SGLang holds KV from before its weights changed, so kvpeer stores and loads "
                "nothing until its cache has been flushed"
            )

    def _runners(self) -> list[Any]:
        workers = self._scheduler.tp_worker, self._scheduler.draft_worker
        return [runner for w in workers if w for _, runner in w.weight_update_runners()]

    def _sum(self) -> Sum:
        """Every tensor rank comes here together. Pipeline stages do not."""
        if self._scheduler is None:
            return Sum("", "cannot reach SGLang's model")
        states = (runner.model.state_dict().items() for runner in self._runners())
        own = sum_tensors([{n.replace(".base_layer", ""): t for n, t in s} for s in states])
        sums, group = [own], self._scheduler.tp_cpu_group
        if (ranks := torch.distributed.get_world_size(group)) > 1:
            torch.distributed.all_gather_object(sums := [own] * ranks, own, group=group)
        if self._config.pp_size > 1:
            return Sum(together(sums).digest, "cannot read those of other pipeline stages")
        return together(sums)

    def _digest_of(self, id: str) -> str:
        """As long as an id. Every rank holds the whole of an adapter."""
        adapter = self._runners()[0].lora_manager.loras.get(id)
        if adapter is None:
            return secrets.token_hex(16)
        if adapter not in self._adapters:
            config = {name: plain(adapter.config.hf_config.get(name)) for name in _ADAPTER_ENTRIES}
            config["server"] = identity.adapter_settings()
            layers = [layer.weights for layer in adapter.layers]
            parts = config, layers, adapter.embedding_layers, adapter.added_tokens_embeddings
            self._adapters[adapter] = sum_tensors(parts).digest.ljust(32, "0")
        return self._adapters[adapter]


_watchers: WeakSet[ServerWeights] = WeakSet()


@cache
def _watch_sglang() -> None:
    """SGLang's own registry of hooks only logs one that it cannot apply, which would be unsafe."""
    from sglang.srt.managers.req import Req
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.managers.scheduler_components.weight_updater import (
        SchedulerWeightUpdaterManager as Updater,
    )
    from sglang.srt.mem_cache.events import LoRANameTable
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

    def begin(name: str, weights: ServerWeights, updater: Any, call: object) -> None:
        if _UPDATES[name](call):
            weights.begin_update()

    def end(name: str, weights: ServerWeights, updater: Any, call: object) -> None:
        """SGLang refuses a call without raising, so only its own state says what is open."""
        if _UPDATES[name](call) and not (updater._session or "weights" in updater.offload_tags):
            weights.end_update()

    _wrap(Scheduler, "run_batch", before=lambda weights, _, batch, *rest: weights.running(batch))
    _wrap(UnifiedRadixCache, "reset", after=lambda weights, _: weights.flushed())
    _wrap(Req, "__init__", after=lambda weights, request, *_: weights.name_adapter(request))
    for name in _UPDATES:
        _wrap(Updater, name, partial(begin, name), partial(end, name))

    resolve = LoRANameTable.resolve

    def resolve_by_id(table: object, extra_key: str | None) -> object:
        """So that KV events still name their adapter."""
        for weights in _watchers:
            extra_key = extra_key and weights.adapter_id(extra_key)
        return resolve(table, extra_key)

    LoRANameTable.resolve = resolve_by_id


def _wrap(
    owner: type,
    name: str,
    before: Callable[..., None] | None = None,
    after: Callable[..., None] | None = None,
) -> None:
    """A method that raises leaves an update open, so nothing more is shared."""
    method = getattr(owner, name)

    @wraps(method)
    def watched(*arguments: object, **options: object) -> object:
        for weights in list(_watchers) if before else ():
            before(weights, *arguments)  # type: ignore[misc]
        result = method(*arguments, **options)
        for weights in list(_watchers) if after else ():
            after(weights, *arguments)  # type: ignore[misc]
        return result

    setattr(owner, name, watched)
