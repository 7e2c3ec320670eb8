"""Learns from the traffic how large a bonus reuse deserves.

It watches a sample of keys, whether or not their blocks are still held, and keeps two tables by
level of use and by age: how much room such blocks would take, and how many hits they would bring.
From these it can tell the hits that any bonus would have had, and it takes the best.
"""

import math
from array import array
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate, islice, zip_longest

LEVELS = 6
STEPS_PER_TURNOVER = 8  # Ages and bonuses are in steps.
# Each rule has a bonus for every level. Until the traffic shows a better one, only blocks that have
# been used very often are favoured. The first of the others is last use alone.
FIRST_RULE = (0, 0, 0, 0, 0, 3 * STEPS_PER_TURNOVER)
RULES = (FIRST_RULE, *(tuple(b * n for n in range(LEVELS)) for b in (0, 1, 3, 6, 12, 24, 48)))
MAX_AGE = 48 * STEPS_PER_TURNOVER

SAMPLES_PER_TURNOVER = 256  # However large the room, so learning costs the same.
MAX_WATCHED = 4096
REVIEW_USES, REVIEW_TURNOVERS = 128, 0.25  # A review waits for both.
FADING = 0.8  # Of the tables, at each review. Slower costs hits when the traffic changes.
ROUNDING = 1.0001  # So that all fits while the room is not full, though the tables are coarse.
MARGIN = 0.002  # Of the traffic. A greater bonus must gain this much, so that noise gives none.

Rule = tuple[int, ...]
Table = list["array[float]"]


class Learner:
    def __init__(self) -> None:
        self.rule: Rule = FIRST_RULE
        self._watched: dict[int, tuple[float, int, float]] = {}  # When, its level and its share.
        self._room: Table = [array("f", [0]) * MAX_AGE for _ in range(LEVELS)]
        self._hits: Table = [array("f", [0]) * MAX_AGE for _ in range(LEVELS)]
        self._filled = self._filled_twice = self._traffic = self._reviewed_at = 0.0
        self._reach = self._reach_of_twice = math.inf  # The age at which unused blocks go.
        self._uses = 0

    def used(self, levels: Iterable[tuple[int, int]], share: float, now: float) -> int:
        """Keys' digests, each of which stands for that share of the room. Time is in turnovers.

        Returns how many were misses that twice the room would have made hits.
        """
        near_misses = 0
        for key, level in levels:
            if last := self._watched.pop(key, None):
                used_at, last_level, _ = last
                self._hits[last_level][_age(used_at, now)] += share
                age = (now - used_at) * STEPS_PER_TURNOVER - self.rule[last_level]
                near_misses += self._reach <= age < self._reach_of_twice
            self._watched[key] = now, level, share
            self._uses += 1
            self._traffic += share
        if self._uses >= REVIEW_USES and now >= self._reviewed_at + REVIEW_TURNOVERS:
            self._uses, self._reviewed_at = 0, now
            self._review(now)
        return near_misses

    def _review(self, now: float) -> None:
        for key in list(islice(self._watched, max(len(self._watched) - MAX_WATCHED, 0))):
            del self._watched[key]
        for used_at, level, share in self._watched.values():
            self._room[level][_age(used_at, now)] += share
        wanted = sum(share for _, _, share in self._watched.values())
        self._filled = self._filled * FADING + min(wanted, 1)
        self._filled_twice = self._filled_twice * FADING + min(wanted, 2)
        hits = {rule: self._hits_with(rule) for rule in RULES}
        best = max(hits, key=hits.__getitem__)
        if hits[best] > hits[self.rule] + MARGIN * self._traffic * (best > self.rule):
            self.rule = best
        room = _running_totals(self._room, self.rule)
        self._reach = _place(room, self._filled) - self.rule[-1]
        self._reach_of_twice = _place(room, self._filled_twice) - self.rule[-1]
        for row in (*self._room, *self._hits):
            row[:] = array("f", [amount * FADING for amount in row])
        self._traffic *= FADING

    def _hits_with(self, rule: Rule) -> float:
        """Fill the room with the most valuable blocks, and count their hits."""
        hits = _running_totals(self._hits, rule)
        end, part = divmod(_place(_running_totals(self._room, rule), self._filled), 1)
        return hits[int(end)] + (part and part * (hits[int(end) + 1] - hits[int(end)]))


def _age(used_at: float, now: float) -> int:
    return min(int((now - used_at) * STEPS_PER_TURNOVER), MAX_AGE - 1)


def _running_totals(table: Table, rule: Rule) -> list[float]:
    """From the most valuable down."""
    rows = ([0.0] * (rule[-1] - more) + row.tolist() for more, row in zip(rule, table, strict=True))
    return list(accumulate(map(sum, zip_longest(*rows, fillvalue=0.0)), initial=0.0))


def _place(totals: list[float], amount: float) -> float:
    """Where running totals pass an amount, or their end if they never do."""
    if (end := bisect_right(totals, amount * ROUNDING)) == len(totals):
        return end - 1
    return end - 1 + (amount * ROUNDING - totals[end - 1]) / (totals[end] - totals[end - 1])
