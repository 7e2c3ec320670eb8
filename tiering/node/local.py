"""An engine's use of a node that is in the same process."""

import threading
from collections.abc import Callable, Sequence
from functools import partial

from p2p import Layout, Reason, Settings, Status
from p2p.interface import Cause, Evict, Probe, logger, printable
from tiering.loading.gain import Reuse
from tiering.loading.request import LoadRequest, Purpose
from tiering.moving.mover import Moved
from tiering.node.client import Client
from tiering.node.filling import PoolSink
from tiering.node.load import Load, LoadOrder
from tiering.node.local_handles import LocalLoad, LocalOffer
from tiering.node.lookup import FleetLookup
from tiering.node.node import Node
from tiering.node.offer import Offer, Remote
from tiering.node.parts import Parts
from tiering.node.peering import RESET_TIMEOUT_S
from tiering.ranks.shard import groups_per_block
from tiering.results import LookupResult
from tiering.store.index import Parents
from tiering.store.slots import Lease


class LocalClient(Client[Lease]):
    """It puts its model's id before each key. The host's node has one for each attached engine."""

    def __init__(self, node: Node, layout: Layout) -> None:
        node.require_room(layout.block_bytes)
        self.node, self._peering, self.layout = node, node.peering, layout
        self.model = node.models.hold(layout, is_engine=True)
        self.pool = pool = self.model.pool  # New weights have blocks of the same size.
        self.process, self.memory = pool.process, pool.memory
        self.settings, self.address = node.settings, node.address
        self._renaming = threading.Lock()
        self._block_tokens = layout.block_tokens
        self._lacks_block_tokens = self._block_tokens is None  # Until that has been said.
        if self.settings.prefill_tokens_per_s:
            self._require_block_tokens()

    @property
    def is_on_own_thread(self) -> bool:
        return self._peering.driver.is_current_thread

    def lease(self) -> Lease:
        return self.pool.lease(True, self.model.id)

    def find(self, keys: Sequence[bytes]) -> list[int | None]:
        return self.pool.find(self.model.space.inward(keys))

    def pin(self, lease: Lease, keys: Sequence[bytes]) -> list[int | None]:
        return self.pool.pin(lease, self.model.space.inward(keys))

    def pin_leading(self, lease: Lease, keys: Sequence[bytes]) -> list[int]:
        return self.pool.pin_leading(lease, self.model.space.inward(keys))

    def take(self, lease: Lease, count: int) -> list[int]:
        return self.pool.take(lease, count)

    def commit(
        self,
        lease: Lease,
        keys: Sequence[bytes],
        parents: Parents,
        slots: Sequence[int],
        tenant: int,
    ) -> None:
        id = self.model.id
        parents = [None if parent is None else id + parent for parent in parents]
        self.pool.commit(lease, [id + key for key in keys], parents, slots, tenant)

    def release(self, lease: Lease) -> None:
        self.pool.release(lease)

    def forget(self, keys: Sequence[bytes]) -> None:
        self.model.storage.forget(self.model.space.inward(keys))

    def load(self, order: LoadOrder, groups: int = 1) -> Load:
        model = self.model
        keys = model.space.inward(order.keys)
        claim = order.remote.claim_in(model.space) if order.remote else None
        must_queue = claim is not None and (order.in_turn or None in self.pool.find(keys))
        request = LoadRequest(
            tuple(keys),
            self._peering.driver.now(),
            order.timeout_s,
            self._tokens_per_key(order.keys),
            tuple(order.hints),
            claim,
            order.skip_missing,
            is_counted=order.counted,
            after=None if order.after is None else model.id + order.after,
        )
        sink = PoolSink(self.pool, model.id, model.incoming, order.tenant)
        job = model.new_job(request, sink)
        load = LocalLoad(self, groups, job, sink.lease)  # So that the job is never ownerless.
        self._peering.begin(partial(model.start, job, must_queue))
        return load

    def look_up(
        self,
        keys: list[bytes],
        peer: str | None,
        fleet: bool,
        answer: Callable[[LookupResult], None],
    ) -> None:
        peering, model, timeout_s = self._peering, self.model, self.settings.load_timeout_s
        now, own = peering.driver.now(), model.space.inward(keys)
        if fleet or peer is None:
            hints, saves = [peer] if peer else [], self._tokens_per_key(keys)
            request = LoadRequest(tuple(own), now, timeout_s, saves, hints, purpose=Purpose.LOOKUP)
            peering.begin(partial(FleetLookup(model, request).start, answer))
            return

        def on_news(probe: Probe, cause: Cause | None) -> None:
            if cause:
                hits = probe.hits if cause.reason is Reason.COMPLETE else bytes(len(keys))
                answer(LookupResult(list(map(bool, hits)), *cause))

        probe = Probe(model.space, peer, own, now + timeout_s, on_news)
        peering.begin(partial(peering.core.probe, probe))

    def offer(self, id: str, will_end: bool) -> Offer:
        return LocalOffer(self, id, will_end)

    def release_offer(self, remote: Remote) -> None:
        claim, peering = remote.claim_in(self.model.space), self._peering
        peering.driver.call(
            partial(peering.core.release, claim), partial(self.model.handoffs.finish, claim)
        )

    def record_prefill(self, tokens: int, seconds: float) -> None:
        self._require_block_tokens()
        self.model.sources.policy.record_prefill(tokens, seconds)

    def record_reuse(self, reuse: Reuse) -> None:
        self._peering.driver.call(partial(self.model.sources.tally.add, reuse))

    def name_weights(self, weights: str) -> None:
        """With other weights it is another model, whose prefills are as fast."""
        with self._renaming:
            self.layout, old = self.layout.with_weights(weights), self.model
            self.model = self.node.models.hold(self.layout, is_engine=True)
            self.model.sources.policy.learn_from(old.sources.policy)
            self.node.models.let_go(old, is_engine=True)
        if self.layout.id != old.id:
            logger.info("an engine of %s now has %s", old.layout.title, self.layout.title)
        self.await_peering()

    def await_peering(self) -> None:
        """Until peers can reach its model."""
        self._peering.ask(lambda: None, RESET_TIMEOUT_S)

    def status(self) -> Status:
        return self.node.status()

    def clear(self) -> None:
        reply = self.node.evict(Evict("", everything=True, models=[self.model.id]))
        if reply.reason:
            raise OSError(f"cannot clear the node: {reply.detail}")

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self.node.models.let_go(self.model, is_engine=True)

    def _tokens_per_key(self, keys: list[bytes]) -> float | None:
        return self._block_tokens and self._block_tokens / groups_per_block(keys)

    def _require_block_tokens(self) -> None:
        if self._lacks_block_tokens:
            self._lacks_block_tokens = False
            logger.warning(
                "the prefill rate is not used, since the layout does not say how many tokens a "
                'block holds: make it with fields={"block_tokens": "16"}, or use a Model'
            )


class EmbeddedClient(LocalClient):
    """The one engine of a node that lives and dies with it."""

    def __init__(
        self, layout: Layout, capacity: int, settings: Settings, parts: Parts | None
    ) -> None:
        node = Node(capacity, settings, parts, layout.block_bytes)
        try:
            super().__init__(node, layout)
            node.start()
        except BaseException:
            node.close()
            raise

    def clear(self) -> None:
        self.node.clear()

    def evacuate(self, timeout_s: float) -> Moved:
        return self.node.evacuate(timeout_s)

    def close(self) -> None:
        self.is_closed, peering = True, self._peering
        try:
            is_due = self.settings.peers and not (peering.is_closed or peering.is_evacuating)
            if is_due and (moved := self.node.evacuate()).listed:
                logger.info("the node at %s %s", self.address, printable(str(moved)))
        finally:
            self.node.close()
