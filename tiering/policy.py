"""Fetch or recompute: running estimates of each peer and of this engine, and two decisions.

Before a pull, `Policy.objection` skips a peer that is predicted to lose. During one, a `Wager`
cuts it short when it is losing. With no estimate of the prefill rate, neither ever objects.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from p2p.core.effects import Context
from p2p.core.reasons import Reason

MAX_PEERS_REMEMBERED = 1024

# A peer that is being skipped gets one real pull after this long, doubling while it still loses.
FIRST_RETRY_S = 2.0
LAST_RETRY_S = 30.0

# One failure may be bad luck. These come from a peer that answers, so each costs a wait.
FAILURES_BEFORE_SKIPPING = 2
_PEERS_FAULT = (Reason.STALLED, Reason.TRANSFER_FAILED, Reason.CORRUPT)

# Older prefills count for this much less with each new one.
PREFILL_DECAY = 0.8


@dataclass
class PeerRecord:
    latency_s: float | None = None  # From asking to the first slice.
    bytes_per_s: float | None = None  # From then on.
    is_warm: bool = False  # The first fetch pays for connecting, so its latency says nothing.
    failures: int = 0
    failed_at: float = -math.inf
    retry_at: float | None = None  # Set while it is being skipped.
    retry_after_s: float = FIRST_RETRY_S


class Policy:
    def __init__(self, context: Context, tokens_per_block: float | None) -> None:
        self._context = context
        self._tokens_per_block = tokens_per_block
        self._prefill_tokens = self._prefill_s = 0.0
        self.peers: dict[str, PeerRecord] = {}

    def record_prefill(self, tokens: int, seconds: float) -> None:
        self._prefill_tokens = self._prefill_tokens * PREFILL_DECAY + tokens
        self._prefill_s = self._prefill_s * PREFILL_DECAY + seconds

    @property
    def prefill_tokens_per_s(self) -> float | None:
        learned = self._prefill_tokens / self._prefill_s if self._prefill_s else None
        return self._context.settings.prefill_tokens_per_s or learned

    @property
    def recompute_block_s(self) -> float | None:
        rate = self.prefill_tokens_per_s
        return self._tokens_per_block / rate if rate and self._tokens_per_block else None

    def objection(self, peer: str, blocks: int) -> tuple[Reason, str] | None:
        record, now = self.peers.get(peer), self._context.now
        if record is None:
            return None
        objection = self._objection(peer, record, blocks)
        if objection is None:
            record.retry_at, record.retry_after_s = None, FIRST_RETRY_S
        elif record.retry_at is None:
            record.retry_at = now + record.retry_after_s
        elif now >= record.retry_at:
            return None  # The retry is spent only when a fetch begins.
        return objection

    def _objection(self, peer: str, record: PeerRecord, blocks: int) -> tuple[Reason, str] | None:
        if record.failures >= FAILURES_BEFORE_SKIPPING:
            return Reason.PEER_DOWN, f"the last {record.failures} fetches from {peer} failed"
        block_s = self.recompute_block_s
        if block_s is None:
            return None
        fetch_s = record.latency_s or 0.0
        if record.bytes_per_s:
            fetch_s += blocks * self._context.endpoint.block_len / record.bytes_per_s
        if fetch_s <= blocks * block_s:
            return None
        times = f"{fetch_s:.3g} s from {peer}, against {blocks * block_s:.3g} s to recompute"
        return Reason.TOO_SLOW, times

    def record(self, peer: str) -> PeerRecord:
        record = self.peers.pop(peer, PeerRecord())
        self.peers[peer] = record
        if len(self.peers) > MAX_PEERS_REMEMBERED:
            del self.peers[next(iter(self.peers))]
        return record


class Meter:
    """Times one pull's fetch from one peer, for that peer's record."""

    def __init__(
        self, context: Context, policy: Policy, peer: str, is_silent: Callable[[], bool]
    ) -> None:
        self._context = context
        self._is_silent = is_silent
        self._record = record = policy.record(peer)
        self._started_at = self.moved_at = context.now
        self._first_at: float | None = None
        self._later_bytes = 0
        if record.retry_at is not None and context.now >= record.retry_at:
            record.retry_after_s = min(2 * record.retry_after_s, LAST_RETRY_S)
            record.retry_at = context.now + record.retry_after_s

    def arrived(self, blocks: int) -> None:
        self.moved_at = self._context.now
        if self._first_at is None:
            self._first_at = self.moved_at
        else:
            self._later_bytes += blocks * self._context.endpoint.block_len

    def ended(self, reason: Reason) -> None:
        record = self._record
        if reason in (Reason.COMPLETE, Reason.MISS):
            record.failures = 0
        elif reason in _PEERS_FAULT and not self._is_silent():  # Sessions track the silent ones.
            record.failures += self._started_at >= record.failed_at  # One incident counts once.
            record.failed_at = self._context.now
            record.retry_at = self._context.now + record.retry_after_s
        if self._first_at is not None:
            if record.is_warm:
                record.latency_s = _blend(record.latency_s, self._first_at - self._started_at)
            record.is_warm = True
            if self.moved_at > self._first_at:
                rate = self._later_bytes / (self.moved_at - self._first_at)
                record.bytes_per_s = _blend(record.bytes_per_s, rate)
        elif reason is Reason.TOO_SLOW:
            record.latency_s = self._context.now - self._started_at


class Wager:
    """A stop-loss on one pull. Its gain is the recomputing that it has saved, less its own time."""

    def __init__(self, context: Context, policy: Policy, blocks: int) -> None:
        self._context = context
        self._block_s = policy.recompute_block_s
        self._blocks_left = blocks
        self._behind_s = 0.0  # How far the gain is below its best.
        self._moved_at = context.now
        self._is_flowing = self._is_losing = False

    def arrived(self, blocks: int) -> None:
        if self._block_s is not None:
            lost_s = self._context.now - self._moved_at - blocks * self._block_s
            self._behind_s = max(0.0, self._behind_s + lost_s)
            # The first wait may be a queue or a handshake, and says nothing of the link.
            self._is_losing = self._is_flowing and lost_s > 0
        self._blocks_left -= blocks
        self._moved_at, self._is_flowing = self._context.now, True

    def is_lost(self) -> bool:
        """Call it from a sweep. A link seen to be slow loses sooner than one that is quiet."""
        if self._block_s is None:
            return False
        stall_timeout_s = self._context.settings.stall_timeout_s
        stake_s = 0.04 * self._blocks_left * self._block_s
        if self._is_losing and self._behind_s > stall_timeout_s / 4 + stake_s:
            return True
        # A frozen peer should be reported as stalled, so that timeout goes first.
        return self._context.clock.passed(self._moved_at + 1.05 * stall_timeout_s + stake_s)


def _blend(old: float | None, new: float) -> float:
    """Average out noise, but believe a large change at once."""
    return (old + new) / 2 if old and old / 2 < new < old * 2 else new
