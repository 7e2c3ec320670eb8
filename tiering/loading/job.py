"""One load, on the driver's thread. It works a turn at a time, and only when it is woken.

    QUEUED → SCANNING → FETCHING → ENDED          any state may end
                ↑           ↓
                └──── AWAITING_SLOTS              only with a sink that answers late

It pins what is here, searches for the rest, and fetches that in transfers, which other loads may
join. When a transfer fails, its blocks are planned again into fresh slots, so no second writer is
ever aimed at a slot in quarantine.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from enum import Enum, auto
from itertools import compress

from p2p import Reason
from p2p.interface import CANCELLED, COMPLETE, TURN_KEYS, UNSET, Cause, Promise, Timer, pick
from tiering.loading import plan
from tiering.loading.policy import StopLoss
from tiering.loading.request import LoadRequest, Purpose
from tiering.loading.search import Search
from tiering.loading.sink import Sink
from tiering.loading.sources import Sources
from tiering.loading.transfer import Transfer
from tiering.loading.wanted import WantedBlocks
from tiering.results import LoadResult

# A transfer that ends for one of these says nothing about its peer to the loads that joined it.
_STARTERS_OWN = (Reason.MISS, Reason.TIMEOUT, Reason.CANCELLED, Reason.TOO_SLOW)

_NEWS_S = 0.01  # How soon to look again at a load that has news waiting. That is about two turns.

_NO_SPACE = Cause(Reason.NO_SPACE, "every slot is pinned, filling or in quarantine")
_TOO_SLOW = Cause(Reason.TOO_SLOW, "the rest is faster to recompute")
_TOO_SHORT = Cause(Reason.TOO_SLOW, "the prompt is too short to repay a search")


class JobState(Enum):
    QUEUED = auto()
    SCANNING = auto()
    FETCHING = auto()
    AWAITING_SLOTS = auto()
    ENDED = auto()


class Job:
    def __init__(
        self, sources: Sources, request: LoadRequest, sink: Sink, on_end: Callable[..., None]
    ) -> None:
        """`on_end` gets the job and its result, just before the caller does."""
        self.sources, self._context = sources, sources.context
        self.request, self._sink, self._on_end = request, sink, on_end
        self.state = JobState.QUEUED
        self.result: Promise[LoadResult] = Promise()
        self.retired: Promise[None] = Promise()  # None of its slots is in quarantine any more.
        self.deadline_at = request.started_at + request.timeout_s
        self._wanted = WantedBlocks(request.distinct, request.after, sink)
        self._scanned = 0
        self._unreleased = 0
        self._search: Search | None = None
        self._stop_loss: StopLoss | None = None
        self._deadline = Timer(self._context.clock)
        self._patience = self._quiet = UNSET  # Most loads never need these.
        self._is_due = self._must_plan = False
        self._is_held = True  # Its caller still wants the blocks pinned.

    @property
    def fetched(self) -> int:
        return self._wanted.fetched

    # What its host asks

    def start_clock(self) -> None:
        self._deadline.set(self.deadline_at, self._time_out)

    def run(self) -> None:
        self.state = JobState.SCANNING
        self._scan()

    def interrupt(self) -> None:
        """Give up the slots that it has, but go on. A stock producer would not serve it again."""
        claim = self.request.claim
        if self.state is JobState.FETCHING and not (claim and self.sources.is_stock(claim.peer)):
            for transfer in list(self._wanted.waits):
                self._leave(transfer, CANCELLED)
            self.replan()

    def let_go(self) -> None:
        self._is_held = False
        if self.result.is_set and not self._sink.release():
            self._context.soon(self.let_go)

    def end(self, cause: Cause) -> None:
        if self.state is JobState.ENDED:
            return
        self.state = JobState.ENDED
        for timer in (self._deadline, self._patience, self._quiet):
            timer.cancel()
        for transfer in list(self._wanted.waits):
            self._leave(transfer, CANCELLED if cause is COMPLETE else cause)
        if search := self._search:
            search.stop()
            self._search = None  # It refers to us, and our keys should not wait for a collection.
        self._sink.load_ended()
        self._finish(cause, self._wanted.missing.find(True))

    # Going forward

    def wake(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._context.soon(self._advance)

    def replan(self) -> None:
        self._must_plan = True
        self.wake()

    def _advance(self) -> None:
        self._is_due = False
        if self.state is JobState.SCANNING:
            self._scan()
        elif self.state is JobState.FETCHING and self._search:
            self._collect(self._search)
            if not self._wanted.left:
                self.end(COMPLETE)
            elif self._stop_loss and self._stop_loss.is_losing(self._wanted.left):
                self.end(_TOO_SLOW)
            elif self._must_plan:
                self._plan(self._search)

    def _scan(self) -> None:
        turn = range(self._scanned, min(self._scanned + TURN_KEYS, len(self._wanted.keys)))
        self._scanned = turn.stop
        self._wanted.pin(list(compress(turn, self._wanted.missing[turn.start : turn.stop])))
        if turn.stop < len(self._wanted.keys):
            self.wake()
        elif not self._wanted.left:
            self.end(COMPLETE)
        else:
            self._begin_fetching()

    def _begin_fetching(self) -> None:
        request, policy = self.request, self.sources.policy
        block_s = None if request.claim else policy.recompute_s(request.tokens_per_key)
        self.state = JobState.FETCHING
        if self._search is None:
            self._wanted.skip_leading()
            self._search = Search(self.sources, self._wanted.keys, block_s, self)
            self._start_search(self._search)
        if block_s:
            self._stop_loss = StopLoss(self._context, self.sources.space.block_bytes, block_s)
            self._check_patience()
        self._plan(self._search)

    def _start_search(self, search: Search) -> None:
        request = self.request
        if request.claim:
            search.start_with(request.claim.peer)
            return
        fleet = request.purpose in (Purpose.ENGINE, Purpose.LOOKUP)
        tokens = request.tokens_per_key and request.tokens_per_key * self._wanted.left
        has_choice = fleet and not request.hints and self._context.settings.peers
        if has_choice and not self.sources.policy.repays_search(tokens):
            fleet, search.failure = False, _TOO_SHORT
        is_copy = request.purpose is Purpose.COPY
        trust_hint = is_copy or self._sink.has_spare(self._wanted.left)
        search.start(request.hints, trust_hint, disk=not is_copy, fleet=fleet)

    def _collect(self, search: Search) -> None:
        before, busy_at = self.fetched, self._busy_at()
        for transfer, wait in list(self._wanted.waits.items()):
            cause, fetch = transfer.cause, transfer.fetch
            if cause is None:
                self._wanted.collect(transfer)
            if cause or not wait.positions:
                self._leave(transfer, CANCELLED)
                self._must_plan = True
            if cause is None or cause is COMPLETE or transfer.is_push:
                continue
            if wait.is_own or cause.reason not in _STARTERS_OWN:
                search.drop(fetch, cause, self._wanted.left, self.request.skip_missing)
        if self._stop_loss and self.fetched > before:
            self._stop_loss.arrived(self.fetched - before, busy_at)

    def _leave(self, transfer: Transfer, cause: Cause) -> None:
        self._wanted.stop_expecting(transfer)
        transfer.leave(self, cause)
        if not transfer.is_released and (transfer.cause or not transfer.waiters):
            self._unreleased += 1
            transfer.on_released += (self._transfer_released,)

    # Planning

    def _plan(self, search: Search) -> None:
        self._must_plan = False
        self._leave_quiet_transfers(search)
        has_unasked = True in self._wanted.unasked
        if has_unasked and (self._start_a_share(search) or self._join_others(search)):
            self.replan()  # One share is a turn's work.
        elif not self._wanted.waits:
            self._give_up_or_ask(search)

    def _start_a_share(self, search: Search) -> bool:
        running = Counter(t.fetch.peer for t, wait in self._wanted.waits.items() if wait.is_own)
        for peer in sorted(search.holders, key=running.__getitem__):
            if running[peer] >= plan.SHARES_IN_FLIGHT:
                break
            size = self._share_size(search, peer)
            if share := plan.next_share(self._wanted.unasked, search.holders, peer, size):
                rest = self._join(search, self._wanted.pin(share))
                return (bool(rest) and self._fetch(peer, rest)) or len(rest) < len(share)
        return False

    def _share_size(self, search: Search, peer: str) -> int:
        if self.request.claim and self.sources.is_stock(peer):
            return len(self._wanted.keys)  # It serves a hand-off in one fetch.
        if len(search.holders) == 1 and search.is_over:
            is_first = not (self.fetched or self._wanted.waits or self.request.claim)
            is_long = self._wanted.left > 2 * plan.HEAD_START_KEYS
            return plan.HEAD_START_KEYS if is_first and is_long else TURN_KEYS
        holder, block_bytes = self._context.health.of(peer), self.sources.space.block_bytes
        return plan.share_blocks(holder, block_bytes, self._wanted.left, len(search.holders))

    def _fetch(self, peer: str, positions: list[int]) -> bool:
        keys, parents = pick(self._wanted.keys, positions), self._wanted.parents(positions)
        claim = self.request.claim
        if (filling := self._sink.reserve(keys, parents)) is None:
            return False
        del keys[len(filling.slots) :]
        terms = self.deadline_at, claim.offer if claim else None, self.request.is_background
        transfer = Transfer(self.sources, filling, self._sink.incoming, peer, keys, *terms)
        self._wait_for(transfer, positions[: len(keys)], is_own=True)
        self.sources.fetch(transfer.fetch)
        return True

    def _join_others(self, search: Search) -> bool:
        """With no holder of its own, a load can still have what other loads bring."""
        if self._wanted.waits:
            return False
        turn = self._wanted.unasked_turn()
        return len(self._join(search, self._wanted.pin(turn))) < len(turn)

    def _join(self, search: Search, positions: list[int]) -> list[int]:
        """Wait for those that are already on their way, and return the others."""
        incoming = self._sink.incoming
        if not incoming:
            return positions
        by_transfer: dict[Transfer | None, list[int]] = defaultdict(list)
        for at in positions:
            by_transfer[incoming.get(self._wanted.keys[at])].append(at)
        for transfer, shared in by_transfer.items():
            if transfer and self._context.awake.now < self._leave_at(search, transfer):
                self._wait_for(transfer, shared, is_own=False)
        return [at for at in positions if self._wanted.unasked[at]]

    def _leave_at(self, search: Search, other: Transfer) -> float:
        """A load does not wait on another's producer, or on another's peer that has gone quiet."""
        if other.fetch.offer is not None:
            claim, node_of = self.request.claim, self._context.health.of
            ours = claim and (node_of(claim.peer), claim.offer)
            return math.inf if ours == (node_of(other.fetch.peer), other.fetch.offer) else -math.inf
        return math.inf if other.fetch.peer in search.holders else other.quiet_at

    def _leave_quiet_transfers(self, search: Search) -> None:
        next_at = math.inf
        for transfer in [t for t, wait in self._wanted.waits.items() if not wait.is_own]:
            if (leave_at := self._leave_at(search, transfer)) <= self._context.awake.now:
                self._leave(transfer, CANCELLED)
            else:
                next_at = min(next_at, leave_at)
        self._quiet = self._context.awake.reset(self._quiet, next_at, self.replan)

    def _wait_for(self, transfer: Transfer, positions: list[int], is_own: bool) -> None:
        transfer.waiters[self] = None
        self._wanted.expect(transfer, positions, is_own)

    def _give_up_or_ask(self, search: Search) -> None:
        if not self._wanted.left:
            self.end(COMPLETE)
            return
        first = self._wanted.unasked.find(True)
        is_held = any(True in hits[first : first + 1] for hits in search.holders.values())
        if is_held and not self._sink.is_late:
            self.end(_NO_SPACE)
        elif not search.is_over:
            return
        elif self._sink.is_late and (is_held or (search.holders and not self.fetched)):
            self._await_slots(plan.located(self._wanted.unasked, search.holders))
        elif self.request.skip_missing and first >= 0:
            self._wanted.unasked[:] = plan.located(self._wanted.unasked, search.holders)
            self.replan()
        else:
            self.end(search.failure)

    def _await_slots(self, wanted: bytes) -> None:
        """The wait is the engine's own doing, so it counts against no limit."""
        left_s = self.deadline_at - self._context.now

        def go_on() -> None:
            if self.state is JobState.AWAITING_SLOTS:
                self.state, self._scanned = JobState.SCANNING, 0
                self.deadline_at = self._context.now + left_s
                self.start_clock()
                self._scan()

        self.state = JobState.AWAITING_SLOTS
        self._deadline.cancel()
        self._patience.cancel()
        self._sink.ask_for_slots(list(compress(self._wanted.keys, wanted)), go_on)

    # Ending

    def _busy_at(self) -> float:
        if self._stop_loss is None or self._search is None:
            return -math.inf
        times = (transfer.busy_at for transfer in self._wanted.waits)
        return min(times, default=self._search.busy_at)

    def _check_patience(self) -> None:
        assert self._stop_loss is not None
        give_up_at = self._stop_loss.give_up_at(self._wanted.left, self._busy_at())
        if self._is_due:  # Its news is yet to be read.
            give_up_at = max(give_up_at, self._context.awake.now + _NEWS_S)
        if give_up_at <= self._context.awake.now:
            self.end(_TOO_SLOW)
        else:
            awake = self._context.awake
            self._patience = awake.reset(self._patience, give_up_at, self._check_patience)

    def _time_out(self) -> None:
        waited = "for capacity" if self.state is JobState.QUEUED else "for its blocks"
        self.end(Cause(Reason.TIMEOUT, f"the load ran out of time waiting {waited}"))

    def _finish(self, cause: Cause, leading: int) -> None:
        request, wanted = self.request, self._wanted
        if leading < 0 or (cause.reason is Reason.TIMEOUT and not wanted.left):
            leading, cause = len(wanted.keys), cause if wanted.left else COMPLETE
        fell_short = cause.reason not in (Reason.COMPLETE, Reason.CANCELLED)
        is_fatal = bool(request.claim) and self._context.settings.failure_policy == "fail"
        failed = fell_short and is_fatal
        if not failed and self._scanned <= leading < len(wanted.keys):  # These may be here too.
            count = self._sink.pin_leading(wanted.keys[leading : leading + TURN_KEYS])
            leading += count
            if count == TURN_KEYS:
                self._context.soon(self._finish, cause, leading)
                return
        usable = 0 if failed else request.usable(wanted.skipped + leading)
        seconds = max(0.0, self._context.now - request.started_at)
        counts = len(request.keys), usable, self.fetched
        result = LoadResult(*counts, seconds, *cause, failed, wanted.from_disk)
        if failed:
            self._sink.release()
        self._on_end(self, result)
        self.result.set(result)
        if failed or not self._is_held:
            self.let_go()
        self._retire_if_quiet()

    def _transfer_released(self) -> None:
        self._unreleased -= 1
        self._retire_if_quiet()

    def _retire_if_quiet(self) -> None:
        if self.result.is_set and not self._unreleased and not self.retired.is_set:
            self.retired.set(None)
