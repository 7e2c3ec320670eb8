"""An engine that owns its pool, as vLLM does: it chooses the slots, and answers late."""

from collections.abc import Callable, Sequence
from functools import partial

from kvpeer.lab.simulation.engine import Engine
from kvpeer.lab.simulation.process import Process
from p2p.interface import ID_BYTES, MISS, Claim, Find
from tiering import Load, LoadResult, Reason, Remote
from tiering.loading.granted import Grant, GrantedSink
from tiering.loading.request import LoadRequest
from tiering.node.local_handles import LocalLoad
from tiering.store.slots import Lease

STEP_S = 0.01
MOST_GRANTS = 4


class GrantingEngine(Engine):
    def __init__(self, process: Process) -> None:
        super().__init__(process)
        find_now = self.client.model.find

        def find(request: Find) -> None:
            process.after_about(STEP_S, partial(process.driver.call, partial(find_now, request)))

        self.client.model.find = find  # type: ignore[method-assign]

    def _start_load(self, keys: Sequence[bytes], peers: Sequence[str], timeout_s: float) -> Load:
        return _Request(self, keys, timeout_s, peers, None).load

    def _start_claim(self, remote: Remote, keys: Sequence[bytes]) -> Load:
        timeout_s = self.tier.settings.handoff_timeout_s
        return _Request(self, keys, timeout_s, (), remote.claim_in(self.client.model.space)).load

    def _expect_load(self, name: str, load: Load, timeout_s: float) -> None:
        within_s = timeout_s + 4 * MOST_GRANTS * STEP_S  # Its clock stops while it awaits slots.
        self._expect(name, load.done, within_s, after_freeze_s=within_s)

    def _check_result(self, name: str, keys: Sequence[bytes], result: LoadResult) -> None:
        self.process.note(f"ends {name} with", result)  # Each grant is checked as it is done.


class _Request:
    def __init__(
        self,
        engine: Engine,
        keys: Sequence[bytes],
        timeout_s: float,
        hints: Sequence[str],
        claim: Claim | None,
    ) -> None:
        process, model = engine.process, engine.client.model
        self._process, self._pool, self._lease, self._grants = (
            process,
            engine.pool,
            engine.client.lease,
            0,
        )
        keys = model.space.inward(keys)
        self._owed: set[bytes] = set()
        keys = [key for key, slot in zip(keys, self._pool.find(keys), strict=True) if slot is None]
        request = LoadRequest(tuple(keys), process.now(), timeout_s, 16, hints, claim)
        self._sink = GrantedSink(keys, lambda keys: self._next_step(self._grant, keys))
        loader = process.node.peering.loader
        self._job = job = model.new_job(request, self._sink)
        job.result.then(self._check)
        self.load = LocalLoad(engine.client, 1, job, self._lease())
        if claim:
            self._grant(keys)
        process.driver.call(lambda: job.run() if loader.accept(job, None) else None)

    def _next_step(self, action: Callable[..., None], *arguments: object) -> None:
        self._process.after_about(STEP_S, partial(action, *arguments))

    def _grant(self, keys: list[bytes]) -> None:
        lease = self._lease()
        slots = dict(zip(keys, self._pool.take(lease, len(keys)), strict=False))
        self._process.note("grants", [key[ID_BYTES:] for key in slots])
        if not slots:
            self._process.driver.call(partial(self._job.end, MISS))
            return
        if not self._grants:
            self._owed = set(slots)
        self._grants += 1
        is_last = self._grants == MOST_GRANTS or len(slots) < len(keys)
        grant = Grant(slots, is_last, partial(self._done, lease, slots))
        self._process.driver.call(partial(self._sink.grant, grant))

    def _done(self, lease: Lease, slots: dict[bytes, int], grant: Grant) -> None:
        keys = grant.arrived
        self._owed.difference_update(keys)
        self._pool.commit(lease, keys, [None] * len(keys), [slots[key] for key in keys])
        self._pool.unpin(lease)
        self._give_back(lease, grant)

    def _give_back(self, lease: Lease, grant: Grant) -> None:
        if grant.released.is_set():
            self._pool.give_back(lease)
        else:
            self._next_step(self._give_back, lease, grant)

    def _check(self, result: LoadResult) -> None:
        if result.reason is Reason.COMPLETE and self._owed:
            self._process.fail(f"a load is complete without {sorted(self._owed)}")
