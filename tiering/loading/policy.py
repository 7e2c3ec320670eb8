"""Fetch or recompute: how fast this engine prefills, and the decisions that follow from it.

Before a pull, the `Policy` skips a search or a peer that is predicted to lose. During one, a
`StopLoss` cuts it short when it is losing. With no estimate of the prefill rate, neither objects.
"""

import statistics
from collections import deque

from p2p import Reason
from p2p.interface import Cause, Context

# Older prefills count for this much less with each new one, so about the last five decide.
PREFILL_DECAY = 0.8
STEPS_REMEMBERED = 15  # Enough for a median that ignores a few odd ones.
# Beside a step's fixed cost, a few tokens can seem to be free. They cost at least this share of it.
LEAST_MARGINAL_SHARE = 0.1

# The least that a search and its fetch take: two round trips, and a load's fixed cost.
SEARCH_S = 0.002

# A losing pull may cost this share of the time to recompute what is left. With the prefix's own
# losses, that keeps a request within a tenth of recomputing.
STAKE_SHARE = 0.04
# A pull that is seen to be slow may also fall this share of a stall timeout behind, for jitter.
JITTER_STALLS = 0.25
# A quiet pull is given just over a stall timeout, so that a frozen peer is reported as stalled.
GIVE_UP_STALLS = 1.05
# Blocks show only when their write ends, so even a winning link can seem a write behind. A small
# write has about this many bytes, and is counted as one block at least and this many at most.
WRITE_BYTES, WRITE_BLOCKS = 256 << 10, 4


class PrefillRate:
    def __init__(self, given: float | None) -> None:
        self.given = given  # Tokens a second. It wins over what is learned.
        self._steps_s: deque[float] = deque(maxlen=STEPS_REMEMBERED)
        self._prefilled = (0.0, 0.0)  # Tokens and seconds, replaced together.

    def record_prefill(self, tokens: int, seconds: float) -> None:
        """Any thread may call it. With no tokens, this is the fixed cost of an engine's step."""
        if not tokens:
            self._steps_s.append(seconds)
            return
        marginal_s = max(seconds - self.step_s, seconds * LEAST_MARGINAL_SHARE)
        old_tokens, old_s = self._prefilled
        self._prefilled = (old_tokens * PREFILL_DECAY + tokens, old_s * PREFILL_DECAY + marginal_s)

    def learn_from(self, other: "PrefillRate") -> None:
        if not any(self._prefilled):
            self._steps_s, self._prefilled = other._steps_s.copy(), other._prefilled

    @property
    def step_s(self) -> float:
        return statistics.median(self._steps_s.copy() or [0.0])

    @property
    def prefill_tokens_per_s(self) -> float | None:
        tokens, seconds = self._prefilled
        return self.given or (seconds and tokens / seconds) or None

    def recompute_s(self, tokens: float | None) -> float | None:
        rate = self.prefill_tokens_per_s
        return tokens / rate if rate and tokens else None

    def repays_search(self, tokens: float | None, steps: int = 0) -> bool:
        """Whether finding `tokens` could beat computing them, if it also takes engine steps."""
        recompute_s = self.recompute_s(tokens)
        return recompute_s is None or recompute_s > SEARCH_S + steps * self.step_s


class Policy(PrefillRate):
    def __init__(self, context: Context, block_bytes: int) -> None:
        super().__init__(context.settings.prefill_tokens_per_s)
        self._context, self._block_bytes = context, block_bytes

    def objection(self, name: str, blocks: int, block_s: float | None) -> Cause | None:
        """Why not to ask this peer for so many blocks, each of which saves `block_s`."""
        peer, objection = self._context.health.get(name), None
        if peer is None:
            return None
        fetch_s = peer.latency_s or 0.0
        if peer.bytes_per_s:
            fetch_s += blocks * self._block_bytes / peer.bytes_per_s
        if peer.is_failing:
            failed = f"the last {peer.failures} fetches from {name} failed"
            objection = Cause(Reason.PEER_DOWN, failed)
        elif block_s is not None and fetch_s > blocks * block_s:
            times = f"{fetch_s:.3g} s from {name}, against {blocks * block_s:.3g} s to recompute"
            objection = Cause(Reason.TOO_SLOW, times)
        return objection if peer.is_skipped(objection is not None, self._context.now) else None


class StopLoss:
    """One pull's gain is the recomputing that it has saved, less its own time.

    Time for which the peer was only busy says nothing of the link. It is waited out for as long
    as recomputing would take. `busy_at` is when the peer last said so.
    """

    def __init__(self, context: Context, block_bytes: int, block_s: float) -> None:
        self._clock, self._stall_s = context.awake, context.settings.stall_timeout_s
        self._block_s = block_s
        self._write_blocks = max(1, min(WRITE_BYTES // block_bytes, WRITE_BLOCKS))
        self._behind_s = 0.0  # How far the gain is below its best.
        self._moved_at = self._clock.now
        self._is_flowing = self._is_losing = False

    def arrived(self, blocks: int, busy_at: float) -> None:
        now = self._clock.now
        lost_s = now - min(max(self._moved_at, busy_at), now) - blocks * self._block_s
        self._behind_s = max(0.0, self._behind_s + lost_s)
        # The first wait may be a queue or a handshake.
        self._is_losing = self._is_flowing and lost_s > 0
        self._moved_at, self._is_flowing = now, True

    def is_losing(self, blocks_left: int) -> bool:
        allowed_s = JITTER_STALLS * self._stall_s + self._stake_s(blocks_left)
        return self._is_losing and self._behind_s > allowed_s

    def give_up_at(self, blocks_left: int, busy_at: float) -> float:
        """When to stop waiting, if nothing more arrives."""
        recompute_s = blocks_left * self._block_s
        quiet_s = GIVE_UP_STALLS * self._stall_s
        latest_at = self._moved_at + max(quiet_s + STAKE_SHARE * recompute_s, recompute_s)
        return min(max(self._moved_at, busy_at) + quiet_s + self._stake_s(blocks_left), latest_at)

    def _stake_s(self, blocks_left: int) -> float:
        return max(STAKE_SHARE * blocks_left, min(self._write_blocks, blocks_left)) * self._block_s
