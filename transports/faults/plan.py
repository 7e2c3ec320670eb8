"""What goes wrong, and when. A plan is plain data, so it can be sent to another process."""

import math
import random
from collections import Counter
from collections.abc import Collection, Sequence
from enum import StrEnum, auto

import msgspec


class Fault(StrEnum):
    # `FaultyTransport`. Each write suffers at most one of these.
    REFUSE = auto()  # Ends as REFUSED.
    BREAK = auto()  # The first half lands, then it ends as BROKEN.
    RAISE_BEFORE_SUBMIT = auto()  # `submit` raises. Nothing lands, and it ends as REFUSED.
    RAISE_AFTER_SUBMIT = auto()  # `submit` raises, yet the write runs to its ending.
    UNKNOWN = auto()  # Reports UNKNOWN, and goes on after `delay_s`.
    STALL = auto()  # Does not move until `release()` or a fence.
    LATE_BROKEN = auto()  # Ends as BROKEN at once, and lands after `delay_s`.
    LATE_DONE = auto()  # Ends as DONE at once, and lands after `delay_s`.
    FLIP_BIT = auto()  # Ends as DONE, with one bit of one block wrong.
    SWAP_BLOCKS = auto()  # Ends as DONE, with two blocks in each other's slots.
    SKIP_WRITE = auto()  # Ends as DONE, and nothing lands.

    THROTTLE = auto()  # Writes share a link of `bytes_per_s`, whatever else they suffer.
    RAISE_ON_POLL = auto()  # `poll` raises. Only polls with a write under way count.

    # `FaultyLink`. Each frame that is sent suffers at most one of these.
    DROP = auto()
    DELAY = auto()  # Leaves after `delay_s`, and later frames to its peer wait behind it.
    REORDER = auto()  # Leaves after `delay_s`, and later frames overtake it.
    DUPLICATE = auto()  # A copy follows after `delay_s`.
    DROP_LINK = auto()  # The connection breaks, and takes the frame with it.


FRAME_FAULTS = frozenset({Fault.DROP, Fault.DELAY, Fault.REORDER, Fault.DUPLICATE, Fault.DROP_LINK})
WRITE_FAULTS = frozenset(Fault) - FRAME_FAULTS - {Fault.THROTTLE, Fault.RAISE_ON_POLL}


class Rule(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Lets `skip` chances pass, then fires with `probability`, at most `times` times."""

    fault: Fault
    skip: int = 0
    times: int | None = None
    probability: float = 1.0
    message_type: str | None = None  # Only frames that are msgpack maps with this `type`.
    delay_s: float = 0.0  # Also holds back a write that suffers any other fault but REFUSE.
    bytes_per_s: float = 0.0

    def __post_init__(self) -> None:
        fault = Fault(self.fault)
        if self.skip < 0 or (self.times or 0) < 0:
            raise ValueError("skip and times cannot be negative")
        if not 0 <= self.probability <= 1:
            raise ValueError(f"probability must be from 0 to 1, not {self.probability}")
        if not 0 <= self.delay_s < math.inf:
            raise ValueError(f"delay_s must be finite and not negative, not {self.delay_s}")
        if fault is Fault.THROTTLE and not self.bytes_per_s > 0:
            raise ValueError("a throttle needs bytes_per_s above 0")
        if self.message_type is not None and fault not in FRAME_FAULTS:
            raise ValueError(f"message_type applies to faults of frames, and {fault} is not one")


class Plan(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A link and a transport can share a plan: each ignores the other's rules."""

    rules: Sequence[Rule] = ()
    seed: int = 0

    def has(self, fault: Fault) -> bool:
        return any(rule.fault == fault for rule in self.rules)


class Dice:
    """One run through a plan. It adds what fires to `fired`."""

    def __init__(self, plan: Plan, fired: Counter[Fault]) -> None:
        self.random = random.Random(plan.seed)
        self._rules = plan.rules
        self._fired = fired
        self._chances = [0] * len(plan.rules)
        self._firings = [0] * len(plan.rules)

    def roll(self, faults: Collection[Fault], frame: bytes = b"") -> Rule | None:
        """The first rule to fire. The chance counts towards every matching rule's `skip`."""
        winner = None
        for index, rule in enumerate(self._rules):
            if rule.fault not in faults:
                continue
            if rule.message_type is not None and rule.message_type != _message_type(frame):
                continue
            self._chances[index] += 1
            armed = self._chances[index] > rule.skip and self._firings[index] != rule.times
            if winner is None and armed and self.random.random() < rule.probability:
                self._firings[index] += 1
                self._fired[rule.fault] += 1
                winner = rule
        return winner


class _Typed(msgspec.Struct):
    type: str


def _message_type(frame: bytes) -> str | None:
    try:
        return msgspec.msgpack.decode(frame, type=_Typed).type
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
