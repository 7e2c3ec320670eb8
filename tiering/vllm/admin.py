"""vLLM's pool, as other nodes ask how it is, list it and evict from it, and as it is evacuated.

These methods wait for the pool's chores, so they must not be called under vLLM's lock.
"""

from collections.abc import Iterator, Mapping
from functools import partial

from vllm.v1.kv_offload.base import ReqContext
from vllm.v1.kv_offload.cpu.policies.base import ChunkStatus

from p2p import Reason, Status
from p2p.interface import (
    ID_BYTES,
    AdminReply,
    Entry,
    Evict,
    Fill,
    ModelStatus,
    Pin,
    PoolStatus,
    Promise,
    Workers,
    logger,
)
from tiering.loading.sources import Sources
from tiering.moving.admin import evict_some, refusal
from tiering.moving.evacuation import evacuate
from tiering.moving.mover import LIST_S
from tiering.node.peering import Peering
from tiering.store.ranking import chosen_by, ranked, rekeyed
from tiering.vllm.finder import BlockFinder
from tiering.vllm.internals import Tiering
from tiering.vllm.ledger import Lineage
from tiering.vllm.pool import EnginePool

POLL_S = 0.001  # As often as vLLM's own thread polls.


class EngineBlocks:
    def __init__(
        self,
        peering: Peering,
        sources: Sources,
        pool: EnginePool,
        finder: BlockFinder,
        running: Mapping[str, ReqContext],
        lineages: Mapping[str, Lineage],
    ) -> None:
        self._peering, self._sources, self._space = peering, sources, sources.space
        self._pool, self._finder, self._running = pool, finder, running
        self._lineages = lineages

    def describe(self) -> Status:
        """On the driver's thread. Unlike the others, it does not wait."""
        space, layout, stored = self._space, self._space.layout, self._pool.stored
        pool = PoolStatus(space.num_slots, space.block_bytes, self._finder.pins, stored=stored)
        pool.bytes = space.num_slots * space.block_bytes
        tables = {"loads": len(self._peering.loader), "engine_lookups": len(self._finder)}
        status = self._peering.status(pool, tables)
        status.prefill_tokens_per_s = self._sources.policy.prefill_tokens_per_s
        status.models = [
            ModelStatus(layout.short_id, layout.model_name, layout, 1, stored, 0, status.gain)
        ]
        if rotten := self._pool.rotten:
            status.counts["rotten_blocks"] = rotten
        return status

    def ranked(self, timeout_s: float = LIST_S) -> list[Entry]:
        return ranked(self._list(timeout_s)[0])

    def fill(self, request: Fill) -> AdminReply:
        why = "only vLLM can fill its pool: copy to a `kvpeer serve` that it has among its peers"
        return refusal(Reason.INCOMPATIBLE, why)

    def evict(self, request: Evict) -> AdminReply:
        entries, stores = self._list(LIST_S)
        store_of = {entry.key: store for entry, store in zip(entries, stores, strict=True)}

        def drop(keys: list[bytes]) -> None:
            self._finish(self._pool.drop([(key[ID_BYTES:], store_of[key]) for key in keys]), LIST_S)

        return evict_some(request, chosen_by(request, entries), drop)

    def pin(self, request: Pin) -> AdminReply:
        """None of them, since vLLM alone decides what its pool keeps."""
        return AdminReply("")

    def evacuate(self, tiering: Tiering) -> None:
        """The engine takes no more steps, and vLLM's polling may be off, so this thread polls."""
        timeout_s = self._peering.context.settings.evacuate_timeout_s

        def run() -> None:
            listed = partial(self.ranked, timeout_s)
            moved = evacuate(self._peering, [self._space], listed, timeout_s)
            logger.info("PeerTier is stopping, and %s", moved)

        (worker := Workers("evacuation")).put(run)
        while not worker.close(wait_s=POLL_S):
            if tiering.lock.acquire(blocking=False):  # An engine that crashed may have kept it.
                try:
                    tiering.poll()
                finally:
                    tiering.lock.release()

    def _list(self, timeout_s: float) -> tuple[list[Entry], list[ChunkStatus]]:
        for context in list(self._running.values()):  # The others were noted as they finished.
            lineage = self._lineages.get(context.req_id, Lineage())
            self._pool.note(context, lineage)
        entries: list[Entry] = []
        stores: list[ChunkStatus] = []
        self._finish(self._pool.list_into(entries, stores), timeout_s)
        id = self._space.layout.id
        return [rekeyed(entry, id.__add__) for entry in entries], stores

    def _finish(self, chore: Iterator[None], timeout_s: float) -> None:
        done: Promise[None] = Promise()

        def run() -> Iterator[None]:
            yield from chore
            done.set(None)

        self._pool.later(run())
        done.wait(timeout_s)
