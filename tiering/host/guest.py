"""One attached engine, as its node sees it. It does no I/O, so it runs in the simulator too.

An engine is a writer. What it holds comes back when it says so, or when every process that could
write for it is known to have gone. Silence and bad messages free nothing.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from p2p.interface import MAX_KEYS, logger
from tiering.handoff import Offer
from tiering.host import messages as m
from tiering.load import Load
from tiering.store.pool import Pool
from tiering.store.shelf import Lease
from tiering.tier import Tier

T = TypeVar("T", Lease, Load, Offer)

MAX_HANDLES = 65_536  # Sixteen for each load that a node runs at once.
MAX_PINS = 2 * MAX_KEYS  # Under one handle.


class Guest:
    def __init__(
        self, tier: Tier, pool: Pool, tell: Callable[[m.Event], None], is_alone: Callable[[], bool]
    ) -> None:
        """`tell` is called from any thread, and must not wait."""
        self._tier, self._pool, self._tell, self._is_alone = tier, pool, tell, is_alone
        self._held: dict[int, Lease | Load | Offer] = {}

    def handle(self, request: m.Request) -> object:
        """The value to reply with. Raises `ValueError` for a request that no engine would make."""
        pool, tier = self._pool, self._tier
        if type(request) is m.Pin:  # Every hit is one of each of these, and `match` is slow.
            pin = pool.pin_leading if request.leading else pool.pin
            return pin(self._lease(request.handle), request.keys)
        if type(request) is m.Release:
            self._release(self._held.pop(request.handle, None))
            return None
        match request:
            case m.Find(_, keys):
                return pool.find(keys)
            case m.Take(_, handle, count):
                return pool.take(self._lease(handle), count)
            case m.Commit(_, handle, keys, parents, slots):
                lease = self._lease(handle)
                own = lease.taken.intersection(slots)
                if not len(keys) == len(parents) == len(slots) == len(own):
                    raise ValueError("it stored into slots that it had not taken")
                pool.commit(lease, keys, parents, slots)
                return True
            case m.Unpin(_, handle) if held := self._find(handle, Lease):
                pool.unpin(held)
            case m.Forget(_, keys):
                tier._storage.forget(keys)
            case m.NameWeights(_, layout):
                tier._blocks.admit(layout)
            case m.StartLoad():
                self._start_load(request)
            case m.AskProgress(_, handle):
                return load.progress if (load := self._find(handle, Load)) else 0
            case m.Cancel(_, handle) if load := self._find(handle, Load):
                load.cancel()
            case m.LookUp(_, handle, keys, peer, fleet):
                answer = tier.lookup(keys, peer, fleet=fleet)
                answer.add_done_callback(lambda _: self._tell(m.LookedUp(handle, answer.result())))
            case m.OpenOffer(_, handle, id, will_end):
                self._keep(handle, partial(tier.offer, id, will_end=will_end))
            case m.AddToOffer(_, handle, keys) if offer := self._find(handle, Offer):
                return offer.add(keys)
            case m.EndOffer(_, handle, aborted) if offer := self._find(handle, Offer):
                offer.abort() if aborted else offer.seal()
            case m.ReleaseRemote(_, remote):
                tier.release(remote)
            case m.Prefilled(_, tokens, seconds):
                tier.record_prefill(tokens, seconds)
            case m.Reused(_, reuse):
                tier.record_reuse(reuse)
            case m.AskStatus():
                return tier.status()
            case m.Clear():
                self.stop_work()
                if self._is_alone():  # One engine does not wipe what its neighbours use.
                    self._clear()
        return None

    def stop_work(self) -> None:
        """Cancel its loads and abort its unfinished offers. Its pins and slots stay."""
        for held in self._held.values():
            if isinstance(held, Load):
                held.cancel()
            elif isinstance(held, Offer) and held.is_open:
                held.abort()

    def release_all(self) -> None:
        """Only once nothing can read or write for it. What it had not stored is never served."""
        self.stop_work()
        while self._held:
            self._release(self._held.popitem()[1])

    def _clear(self) -> None:
        try:
            self._tier.clear()
        except OSError as error:  # The disk's fault, and not the engine's.
            logger.error("%s", error)

    def _start_load(self, request: m.StartLoad) -> None:
        tier, keys, handle = self._tier, request.keys, request.handle
        if request.remote:
            start = partial(tier.claim, request.remote, keys, in_turn=request.in_turn)
        else:
            start = partial(tier.load, keys, request.hints)
        start = partial(start, timeout_s=request.timeout_s, skip_missing=request.skip_missing)
        load = self._keep(handle, partial(start, after=request.after, counted=request.counted))
        load.add_done_callback(lambda result: self._tell(m.Loaded(handle, result)))
        load._progress.retired.then(lambda _: self._tell(m.Retired(handle)))

    def _lease(self, handle: int) -> Lease:
        lease = self._find(handle, Lease) or self._keep(handle, self._pool.lease)
        if len(lease.pinned) > MAX_PINS:
            raise ValueError(f"it has more than {MAX_PINS} pins under one handle")
        return lease

    def _find(self, handle: int, kind: type[T]) -> T | None:
        held = self._held.get(handle)
        return held if isinstance(held, kind) else None

    def _keep(self, handle: int, make: Callable[[], T]) -> T:
        if handle in self._held:
            raise ValueError(f"it used the handle {handle} twice")
        if len(self._held) >= MAX_HANDLES:
            raise ValueError(f"it holds more than {MAX_HANDLES} leases, loads and offers")
        self._held[handle] = made = make()
        return made

    def _release(self, held: Lease | Load | Offer | None) -> None:
        """A load that is only dropped runs on, and an offer waits for its consumer."""
        if isinstance(held, Lease):
            self._pool.release(held)
        elif isinstance(held, Load) and held.done():
            held.release()
