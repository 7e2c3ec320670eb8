"""Hand-offs between engines of several ranks, each rank with a `Tier` of its own.

A consumer rank claims its heads from the producer ranks that hold them. The ranks then wait for
one another in short turns: each says how its own loads stand, and all draw the same conclusion.
No collective waits on a transfer, so a rank that misses one is dead or stuck, and not just slow.
"""

import socket
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, Self

from p2p import Reason
from tiering.loading.request import too_large
from tiering.node.load import Load
from tiering.node.offer import Remote
from tiering.ranks.collective import Collective, RankLost
from tiering.ranks.shard import Shard, route
from tiering.results import LoadResult
from tiering.tier import Tier

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

TURN_S = 0.02
ADDRESS_BYTES = 255
REASONS = list(Reason)


class Ranks:
    """One rank's view of its engine. All of the ranks make theirs together.

    `group` is a gloo group of these ranks that nothing else uses. Calls that are *collective* must
    be made by every rank in the same order, no more than `timeout_s` apart.
    """

    def __init__(
        self, tier: Tier, shard: Shard, group: "ProcessGroup | None" = None, timeout_s: float = 30.0
    ) -> None:
        self._tier, self._shard = tier, shard
        self._collective = collective = Collective(group, timeout_s)
        if (shard.rank, shard.ranks) != (collective.rank, collective.size):
            raise ValueError(
                f"the shard is for rank {shard.rank} of {shard.ranks}, "
                f"but this is rank {collective.rank} of a group of {collective.size}"
            )
        host, address = zlib.crc32(socket.gethostname().encode()), tier.address.encode()
        rows = collective.exchange([host, *address.ljust(ADDRESS_BYTES)])
        # A host's node may be down now, or come back on another port. So the ranks that share
        # this one's node have None here, and go by the address that it has at the time.
        self._addresses = [
            None if row == rows[shard.rank] else bytes(row[1:]).decode().rstrip() for row in rows
        ]

    def remotes(self, id: str) -> list[Remote]:
        """On a producer: where the offer `id` is on each rank, for `Params.reply`."""
        return [Remote(address or self._tier.address, id) for address in self._addresses]

    def claim(
        self, producers: Sequence[Remote], keys: Iterable[bytes], timeout_s: float | None = None
    ) -> "RankLoad":
        """Receive this rank's heads of the blocks `keys`. It does not wait for the other ranks."""
        tier, shard, keys = self._tier, self._shard, list(keys)
        if not producers:
            raise ValueError("a claim needs the offer on each of the producer's ranks")
        loads, refusal = {}, None
        if problem := self._mismatch(producers):
            refusal = Reason.INCOMPATIBLE, problem
        elif problem := too_large(len(shard.keys(keys)), tier.num_slots, tier.settings):
            refusal = Reason.TOO_LARGE, problem  # Though each producer's part might fit alone.
        if refusal:
            self.release(producers)
            failed = tier.settings.failure_policy == "fail"
            outcome = LoadResult(len(keys), 0, 0, 0.0, *refusal, failed)
        else:
            mine = route(shard, producers)
            for remote, groups in mine.reads.items():
                load = tier.claim(remote, shard.keys(keys, groups), timeout_s, in_turn=True)
                loads[load] = len(groups)
            for remote in mine.unread:
                tier.release(remote)
            outcome = LoadResult(len(keys), len(keys), len(keys), 0.0, Reason.COMPLETE)
        return RankLoad(self._collective, producers[0].id, loads, outcome)

    def release(self, producers: Sequence[Remote]) -> None:
        """Give up this rank's share of a hand-off that it has not claimed. There is no result."""
        if not self._mismatch(producers):
            mine = route(self._shard, producers)
            producers = [*mine.reads, *mine.unread]
        for remote in producers:
            self._tier.release(remote)

    def _mismatch(self, producers: Sequence[Remote]) -> str:
        """The list comes from a request, so one that cannot be right must not raise."""
        try:
            replace(self._shard, rank=0, ranks=len(producers))
        except ValueError as error:
            return f"the producer's ranks do not fit this model: {error}"
        return ""


class _Standing(NamedTuple):
    """What a rank says in each turn."""

    call: int  # Which hand-off it is asking about, and which question.
    is_ready: int
    is_out_of_time: int
    is_futile: int  # Nothing that the other ranks still receive could be used.
    usable: int
    fetched: int
    reason: int
    failed: int


class RankLoad:
    """One rank's part of a hand-off. Its blocks stay pinned until it is released, or dropped."""

    def __init__(
        self, collective: Collective, id: str, loads: dict[Load, int], best: LoadResult
    ) -> None:
        """`loads` has the head groups that each one brings. They can only worsen `best`."""
        self._collective, self._id, self._loads, self._best = collective, id, loads, best
        self._started_at = time.monotonic()
        self._is_cancelled = False
        self._agreed: LoadResult | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def agree(self, timeout: float | None = None) -> LoadResult | None:
        """Collective. The prefix that every rank has, or None on all of them after `timeout`."""
        if self._agreed is None:
            try:
                if standings := self._wait("agree", _has_ended, timeout):
                    self._agreed = self._conclude(standings)
            except RankLost as error:
                self.release()
                # An engine that has lost a rank cannot recompute, whatever the policy.
                self._agreed = self._result(0, 0, Reason.UNREACHABLE, str(error), failed=True)
        return self._agreed

    def wait_until_retired(self, timeout: float | None = None) -> bool:
        """Collective. Whether every rank's transfers have ended. False too if a rank is lost."""
        try:
            return bool(self._wait("retire", Load.wait_until_retired, timeout))
        except RankLost:
            return False

    def cancel(self) -> None:
        """End it soon on this rank, and on the others at their next collective call."""
        self._is_cancelled = True
        for load in self._loads:
            load.cancel()

    def release(self) -> None:
        """Cancel it, and let this rank's blocks be evicted."""
        # The other ranks must not count on blocks that may be evicted here.
        self._best = _worst([self._best, replace(self._best, usable=0, reason=Reason.CANCELLED)])
        for load in self._loads:
            load.release()

    def _wait(
        self, question: str, is_ready: Callable[[Load, float], bool], timeout: float | None
    ) -> list[_Standing] | None:
        call = zlib.crc32(f"{question} {self._best.requested} {self._id}".encode())
        give_up_at = time.monotonic() + (float("inf") if timeout is None else timeout)
        while True:
            turn_ends_at = min(time.monotonic() + TURN_S, give_up_at)
            ready = all(is_ready(load, _until(turn_ends_at)) for load in self._loads)
            mine = self._standing(call, ready, time.monotonic() >= give_up_at)
            standings = list(map(_Standing._make, self._collective.exchange(mine)))
            if any(standing.call != call for standing in standings):
                raise RuntimeError(f"the ranks are out of step: not all are at {self._id!r}")
            if all(standing.is_ready for standing in standings):
                return standings
            if any(standing.is_futile for standing in standings):
                self.cancel()
            if any(standing.is_out_of_time for standing in standings):
                return None

    def _standing(self, call: int, is_ready: bool, is_out_of_time: bool) -> _Standing:
        own = self._own_result()
        is_futile = self._is_cancelled or own.usable == 0
        outcome = own.usable, own.fetched, REASONS.index(own.reason), own.failed
        return _Standing(call, is_ready, is_out_of_time, is_futile, *outcome)

    def _own_result(self) -> LoadResult:
        """The best that this rank can still do, in whole blocks, from the loads that have ended."""
        results = [self._best]
        for load, groups in self._loads.items():
            if load.done():
                results.append(load.result().in_blocks(groups))
        return _worst(results)

    def _conclude(self, standings: list[_Standing]) -> LoadResult:
        results = [
            self._result(s.usable, s.fetched, REASONS[s.reason], f"on rank {rank}", bool(s.failed))
            for rank, s in enumerate(standings)
        ]
        rank = self._collective.rank
        if detail := self._own_result().detail:
            results[rank] = replace(results[rank], detail=f"on rank {rank}: {detail}")
        worst = _worst(results)
        if worst.failed:
            self.release()
        return replace(worst, detail="") if worst.reason is Reason.COMPLETE else worst

    def _result(
        self, usable: int, fetched: int, reason: Reason, detail: str, failed: bool
    ) -> LoadResult:
        seconds = time.monotonic() - self._started_at
        return LoadResult(self._best.requested, usable, fetched, seconds, reason, detail, failed)


def _worst(results: list[LoadResult]) -> LoadResult:
    # One part's failure cancels the others, so a cancellation is the reason only if it is alone.
    cause = min(
        results, key=lambda r: (r.reason is Reason.COMPLETE, r.reason is Reason.CANCELLED, r.usable)
    )
    usable, fetched = min(r.usable for r in results), min(r.fetched for r in results)
    return replace(cause, usable=usable, fetched=fetched, failed=any(r.failed for r in results))


def _has_ended(load: Load, timeout: float) -> bool:
    with suppress(TimeoutError):
        load.result(timeout)
    return load.done()


def _until(moment: float) -> float:
    return max(0.0, moment - time.monotonic())
