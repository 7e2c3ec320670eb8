"""Finds and pins vLLM's blocks for peers. It runs under vLLM's lock, so it works in short turns."""

import time
from array import array
from collections import deque
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count

from vllm.v1.kv_offload.base import LookupResult, ReqContext, TierFilter
from vllm.v1.kv_offload.tiering.base import JobResult, ParentManager, TransferJob

from p2p import Layout
from p2p.interface import Find, PoolOwner, Unpin
from tiering.vllm.mailbox import Mailbox
from tiering.vllm.pool import EnginePool

TURN_S = 0.002  # The longest that the scheduler should wait for its lock.

# A block that is already on its way from the GPU or a disk is awaited for this long. A stock client
# drops its session if a lookup takes 8 s.
PENDING_PATIENCE_S = 4.0

_HIT, _MISS = LookupResult.HIT, LookupResult.MISS

# Promoting from another tier would evict this node's own blocks for a peer's sake.
_POOL_ONLY = TierFilter(matchers=())


@dataclass
class _OpenFind:
    find: Find
    context: ReqContext
    give_up_at: float
    pending: Sequence[bytes] = ()


class BlockFinder(PoolOwner):
    def __init__(
        self,
        mailbox: Mailbox,
        pool: EnginePool,
        loading: Container[bytes],
        layout: Callable[[], Layout],
    ) -> None:
        self._mailbox, self._pool, self._layout = mailbox, pool, layout
        self.sums: array[int] | None = pool.sums
        self._loading = loading
        self._parked: deque[_OpenFind] = deque()
        self._numbers = count()
        self.finds: deque[Find] = deque()
        self.pins = 0

    def __len__(self) -> int:
        return len(self.finds) + len(self._parked)

    # On the driver's thread, which never takes vLLM's lock

    @property
    def layout(self) -> Layout:
        return self._layout()

    def find(self, request: Find) -> None:
        self.finds.append(request)

    def recheck(self, keys: list[bytes]) -> None:
        self._pool.recheck(keys)

    # Under that lock

    def hold(self, job: TransferJob) -> Unpin:
        """vLLM keeps a store job's blocks pinned until the job is reported."""
        self.pins += len(job.keys)
        return partial(self._mailbox.to_engine, partial(self._report, job))

    def promote(self, parent: ParentManager, keys: Sequence[bytes], context: ReqContext) -> None:
        """Have vLLM's other tiers load those that they hold. It also pins any that are here."""
        if job := parent.claim_hits(keys, context).job:
            self.hold(job)()

    def serve(self, parent: ParentManager, now: float) -> None:
        """`now` is when this turn began."""
        replies: list[Callable[[], None]] = []
        for _ in range(len(self._parked)):
            if time.monotonic() > now + TURN_S / 2:
                break
            asked = self._parked.popleft()
            if now < asked.give_up_at and self._pending(parent, asked):
                self._parked.append(asked)
            else:
                replies += self._attempt(parent, asked, may_wait=now < asked.give_up_at)
        while self.finds and time.monotonic() < now + TURN_S:
            context = ReqContext(f"kvpeer-{next(self._numbers)}", load_tier_filter=_POOL_ONLY)
            parent.on_new_request(context)
            asked = _OpenFind(self.finds.popleft(), context, now + PENDING_PATIENCE_S)
            replies += self._attempt(parent, asked, may_wait=True)
        if replies:
            self._mailbox.to_driver(*replies)

    def _pending(self, parent: ParentManager, asked: _OpenFind) -> bool:
        answers = [parent.lookup(key, asked.context) for key in asked.pending]
        return self._note_pending(asked, asked.pending, answers)

    def _note_pending(
        self, asked: _OpenFind, keys: Sequence[bytes], answers: list[LookupResult]
    ) -> bool:
        # What this node is itself loading is not waited for: it may be due from the one who asks.
        asked.pending = [
            key
            for key, answer in zip(keys, answers, strict=True)
            if answer is not _HIT and answer is not _MISS and key not in self._loading
        ]
        return bool(asked.pending)

    def _attempt(
        self, parent: ParentManager, asked: _OpenFind, may_wait: bool
    ) -> list[Callable[[], None]]:
        """The reply, or none if it must wait. A hit is only good until the lock is let go."""
        find, context = asked.find, asked.context
        answers = [parent.lookup(key, context) for key in find.keys]
        if may_wait and self._note_pending(asked, find.keys, answers):
            self._parked.append(asked)
            return []
        hits = [key for key, answer in zip(find.keys, answers, strict=True) if answer is _HIT]
        slot_of, unpin = dict.fromkeys(hits, 0), None  # Without a pin, only presence counts.
        if find.pin and hits:
            job = parent.claim_hits(hits, context, promote=False).job
            hits = list(job.keys)  # Each only once.
            if find.is_use:
                parent.on_demand(hits, time.monotonic())
            self._pool.clear_stale_sums(hits, slots := job.chunk_ids.tolist())
            slot_of, unpin = dict(zip(hits, slots, strict=True)), self.hold(job)
        parent.on_request_finished(context)
        return [partial(find.reply, list(map(slot_of.get, find.keys)), unpin)]

    def _report(self, job: TransferJob) -> JobResult:
        self.pins -= len(job.keys)
        return JobResult(job.job_id, success=True)
