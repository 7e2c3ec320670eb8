"""The pool's owner on the driver's thread: it admits loads, runs them, and finds blocks for peers.

    queued → running → ended → retired        only a hand-off queues, for capacity

A running load pins what is here, searches for the rest, and fetches it in transfers, which other
loads may share. When a transfer fails, its blocks are planned again into fresh slots, so no second
writer is ever aimed at a slot in quarantine.
"""

from collections import deque
from collections.abc import Callable
from functools import partial

from p2p.core.effects import Find
from p2p.core.reasons import Reason
from p2p.core.recent import Recent
from p2p.core.requests import Claim, Fetch
from p2p.core.status import Status
from tiering.admission import too_large
from tiering.fleet import Fleet
from tiering.load import LoadState
from tiering.planner import plan
from tiering.policy import Wager
from tiering.pool import Pool
from tiering.results import LoadResult
from tiering.search import Search
from tiering.transfer import Transfer

MAX_LOADS = 4096
MAX_QUEUED_HANDOFFS = 1024

# A transfer that ends for one of these says nothing about its peer to the loads that shared it.
_STARTERS_OWN = (Reason.MISS, Reason.TIMEOUT, Reason.CANCELLED, Reason.TOO_SLOW)


class Loader:
    def __init__(self, fleet: Fleet, pool: Pool) -> None:
        self._fleet, self._node, self._context = fleet, fleet.node, fleet.context
        self._pool = pool
        self.call = fleet.driver.call
        self._running: dict[LoadState, None] = {}
        self._queued: deque[LoadState] = deque()
        self._incoming: dict[bytes, Transfer] = {}
        self._pushes: list[Transfer] = []
        keep_s = self._context.settings.hold_timeout_s
        self._finished_offers: Recent[str, None] = Recent(self._context.clock, keep_s)

    # What the tier asks

    def start(self, load: LoadState) -> None:
        if problem := self._too_large(load.keys):
            self._end(load, Reason.TOO_LARGE, problem)
        elif len(self._running) >= MAX_LOADS:
            self._end(load, Reason.OVERLOADED, f"{MAX_LOADS} loads are running")
        elif load.claim is None or not (load.in_turn or None in self._pool.find(load.keys)):
            self._run(load)
        elif len(self._queued) >= MAX_QUEUED_HANDOFFS:
            self._end(load, Reason.OVERLOADED, f"{MAX_QUEUED_HANDOFFS} hand-offs are queued")
        else:
            self._queued.append(load)
            self._admit()
            if load in self._queued:
                self._node.keep(load.claim, load.deadline_at - self._context.now)

    def cancel(self, load: LoadState) -> None:
        self._end(load, Reason.CANCELLED)

    def let_go(self, load: LoadState) -> None:
        load.is_held = False
        if load.result.done():
            self._unpin(load)
            self._admit()

    def release(self, claim: Claim) -> None:
        self._finished_offers.put(claim.offer, None)
        self._node.release(claim)
        for push in list(self._pushes):
            if push.fetch.offer == claim.offer and not push.loads:
                self._node.cancel(push.fetch)

    def reset(self, on_done: Callable[[], None]) -> None:
        def finish() -> None:
            self.cancel_all()  # A load begun meanwhile has counted blocks that are about to go.
            on_done()

        self.cancel_all()
        self._node.reset(finish)

    def cancel_all(self) -> None:
        for load in [*self._queued, *self._running]:
            self._end(load, Reason.CANCELLED)

    # What the node asks

    def find(self, request: Find) -> None:
        if request.pin:
            slots = self._pool.pin(request.keys)
            request.reply(slots, partial(self._pool.unpin, slots))
        else:
            request.reply(self._pool.find(request.keys), None)

    def accept_push(self, claim: Claim, keys: list[bytes]) -> Fetch | None:
        """A push fills the cache ahead of its claim. If it is refused, the claim fetches."""
        is_claimed = any(load.claim and load.claim.offer == claim.offer for load in self._running)
        is_wanted = keys and not is_claimed and claim.offer not in self._finished_offers
        if not is_wanted or self._queued or self._too_large(keys) or len(set(keys)) < len(keys):
            return None
        slots = self._pool.take(len(keys)) if self._pool.has_room_for(keys) else []
        if len(slots) < len(keys):
            self._pool.give_back(slots)
            return None
        deadline_at = self._context.now + self._context.settings.handoff_timeout_s
        push = self._transfer(claim.peer, _parents(keys), slots, deadline_at, claim.offer)
        self._pushes.append(push)
        return push.fetch

    def status(self) -> Status:
        tables = {"loads": len(self._running), "queued_handoffs": len(self._queued)}
        tables |= {"incoming_blocks": len(self._incoming), "taken_slots": self._pool.taken}
        return self._fleet.status(self._pool.pinned, self._pool.stored, tables)

    def sweep(self) -> None:
        clock = self._context.clock
        self._finished_offers.sweep()
        for load in [*self._queued, *self._running]:
            if clock.passed(load.deadline_at):
                waited = "for capacity" if load.search is None else "for its blocks"
                self._end(load, Reason.TIMEOUT, f"the load ran out of time waiting {waited}")
            elif load.wager and load.wager.is_lost():
                self._end(load, Reason.TOO_SLOW, "the rest is faster to recompute")
            elif load.search:
                load.search.sweep()
                if any(t.starter is not load and t.is_quiet() for t in load.transfers):
                    self._plan(load)
        self._admit()
        if self._queued:
            clock.sweep_soon()  # Other threads unpin without telling us.

    # Admission

    def _too_large(self, keys: list[bytes]) -> str:
        return too_large(len(keys), self._pool.num_slots, self._context.settings)

    def _admit(self) -> None:
        # A queued hand-off pins nothing, or two of them could each hold what the other needs.
        while self._queued and self._has_room_for(self._queued[0]):
            self._run(self._queued.popleft())

    def _has_room_for(self, load: LoadState) -> bool:
        pushed = {
            push for push in self._pushes if load.claim and push.fetch.offer == load.claim.offer
        }
        return self._pool.has_room_for(
            [k for k in load.keys if self._incoming.get(k) not in pushed]
        )

    # Running

    def _run(self, load: LoadState) -> None:
        self._running[load] = None
        load.parents = _parents(load.keys)
        load.missing = dict.fromkeys(load.parents, 0)
        self._collect(load, list(load.missing))
        if not load.missing:
            self._end(load, Reason.COMPLETE)
            return
        wanted = list(load.missing)
        load.missing = {key: position for position, key in enumerate(wanted)}
        load.search = Search(self._fleet, wanted, load.deadline_at, partial(self._plan, load))
        if load.claim:
            load.search.start_with(load.claim.peer)
        else:
            load.wager = Wager(self._context, self._fleet.policy, len(wanted))
            load.search.start(load.hints, trust_hint=self._pool.unused >= len(wanted))
        self._plan(load)

    def _collect(self, load: LoadState, keys: list[bytes]) -> int:
        """Pin those of these missing keys that are in the pool now."""
        pins = {k: s for k, s in zip(keys, self._pool.pin(keys), strict=True) if s is not None}
        load.pins |= pins
        for key in pins:
            del load.missing[key]
        return len(pins)

    def _plan(self, load: LoadState) -> None:
        search = load.search
        if search is None or load.result.done():
            return
        self._collect(load, list(load.missing))
        next_steps = plan(self._fleet, load, search, self._incoming)
        for transfer in list(load.transfers):
            if transfer.starter is not load and transfer not in next_steps.joins:
                self._leave(load, transfer, Reason.CANCELLED)
        for transfer in next_steps.joins:
            if load not in transfer.loads:
                self._join(load, transfer)
        is_full = not all(self._fetch(load, peer, keys) for peer, keys in next_steps.fetches)
        if not load.missing:
            self._end(load, Reason.COMPLETE)
        elif any(not transfer.is_over for transfer in load.transfers):
            return
        elif is_full:
            self._end(load, Reason.NO_SPACE, "every slot is pinned, filling or in quarantine")
        elif search.is_over:
            self._end(load, *search.failure)

    def _fetch(self, load: LoadState, peer: str, keys: list[bytes]) -> bool:
        """False if there were not slots for all of them."""
        slots = self._pool.take(len(keys))
        if slots:
            parents = {key: load.parents[key] for key in keys[: len(slots)]}
            offer = load.claim.offer if load.claim else None
            transfer = self._transfer(peer, parents, slots, load.deadline_at, offer)
            transfer.starter = load
            self._join(load, transfer)
            self._node.fetch(transfer.fetch)
        return len(slots) == len(keys)

    def _transfer(
        self,
        peer: str,
        parents: dict[bytes, bytes | None],
        slots: list[int],
        deadline_at: float,
        offer: str | None,
    ) -> Transfer:
        transfer = Transfer(self._fleet, self._pool, self, peer, parents, slots, deadline_at, offer)
        self._incoming.update(dict.fromkeys(parents, transfer))
        return transfer

    def _join(self, load: LoadState, transfer: Transfer) -> None:
        load.transfers.append(transfer)
        transfer.loads.append(load)

    def _leave(self, load: LoadState, transfer: Transfer, reason: Reason) -> None:
        if load in transfer.loads:
            transfer.loads.remove(load)
        if not transfer.loads and transfer.starter is None:
            transfer.starter = load  # A push belongs to the last claim that waited for it.
        if transfer.loads or transfer.starter is not load:
            load.transfers.remove(transfer)  # Otherwise the load retires when its slots come back.
        if not transfer.loads:
            self._node.cancel(transfer.fetch, reason)

    # What transfers report

    def committed(self, transfer: Transfer, keys: list[bytes]) -> None:
        for load in list(transfer.loads):
            count = self._collect(load, [key for key in keys if key in load.missing])
            load.fetched += count
            if load.wager:
                load.wager.arrived(count)
            if not load.missing:
                self._end(load, Reason.COMPLETE)

    def transfer_ended(self, transfer: Transfer) -> None:
        fetch = transfer.fetch
        for key in fetch.keys:
            if self._incoming.get(key) is transfer:
                del self._incoming[key]
        if transfer in self._pushes:
            self._pushes.remove(transfer)
        loads, transfer.loads = transfer.loads, []
        for load in loads:
            is_starter = transfer.starter is load
            is_blamed = is_starter or (transfer.starter and fetch.reason not in _STARTERS_OWN)
            if transfer.starter is None and load is loads[-1]:
                transfer.starter = load
            elif not is_starter:
                load.transfers.remove(transfer)
            if load.search and fetch.reason and fetch.reason is not Reason.COMPLETE and is_blamed:
                load.search.drop(fetch.peer, fetch.reason, fetch.detail)
        for load in loads:
            self._plan(load)

    def transfer_released(self, transfer: Transfer) -> None:
        load = transfer.starter
        if load and transfer in load.transfers:
            load.transfers.remove(transfer)
            self._retire_if_quiet(load)
        self._admit()

    # Ending

    def _end(self, load: LoadState, reason: Reason, detail: str = "") -> None:
        if load.result.done():
            return
        if load in self._queued:
            self._queued.remove(load)
        self._running.pop(load, None)
        for transfer in list(load.transfers):
            self._leave(load, transfer, Reason.CANCELLED if reason is Reason.COMPLETE else reason)
        if load.claim:
            self.release(load.claim)

        fell_short = reason not in (Reason.COMPLETE, Reason.CANCELLED)
        failed = fell_short and bool(load.claim) and self._context.settings.failure_policy == "fail"
        usable = 0 if failed else self._usable(load)
        if failed or not load.is_held:
            self._unpin(load)
        seconds = max(0.0, self._context.now - load.started_at)
        self._fleet.record_load(reason, detail, seconds)
        load.result.set_result(
            LoadResult(len(load.keys), usable, load.fetched, seconds, reason, detail, failed)
        )
        self._retire_if_quiet(load)

    def _usable(self, load: LoadState) -> int:
        if not load.parents:  # It never ran, but its prefix may be here all the same.
            keys = list(dict.fromkeys(load.keys))
            load.pins = dict(zip(keys, self._pool.pin_leading(keys), strict=False))
        return [*map(load.pins.__contains__, load.keys), False].index(False)

    def _unpin(self, load: LoadState) -> None:
        self._pool.unpin([load.pins.pop(key, None) for key in load.keys])

    def _retire_if_quiet(self, load: LoadState) -> None:
        if load.result.done() and not load.transfers:
            load.retired.set()


def _parents(keys: list[bytes]) -> dict[bytes, bytes | None]:
    """Each distinct key, in order, with the one before it."""
    distinct = list(dict.fromkeys(keys))
    return dict(zip(distinct, [None, *distinct], strict=False))
