"""What a host asks the engine to load."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from p2p import Settings
from p2p.interface import TURN_KEYS, Claim


class Purpose(Enum):
    """Only an engine's loads are counted, and only they and lookups search the fleet."""

    ENGINE = auto()
    LOOKUP = auto()
    FOR_PEER = auto()  # From the disk, for a peer that has asked.
    COPY = auto()  # From one peer.


@dataclass(eq=False)
class LoadRequest:
    """Made on the caller's thread, which pays for the one pass over all of its keys."""

    keys: tuple[bytes, ...]
    started_at: float
    timeout_s: float
    tokens_per_key: float | None = None  # What one key saves. Without it, there is no policy.
    hints: Sequence[str] = ()
    claim: Claim | None = None  # Set for a hand-off.
    skip_missing: bool = False  # Blocks are of use after a gap too, as with a sliding window.
    purpose: Purpose = Purpose.ENGINE
    is_background: bool = False  # It is for a copy, here or elsewhere, which no engine waits for.
    is_counted: bool = True  # In the gain. An engine that makes several for a prompt counts itself.
    after: bytes | None = None  # The key before these in their prompt.
    distinct: tuple[bytes, ...] = field(init=False)

    def __post_init__(self) -> None:
        seen: set[bytes] = set()
        for start in range(0, len(self.keys), TURN_KEYS):  # Other threads can run in between.
            seen.update(self.keys[start : start + TURN_KEYS])
        has_repeats = len(seen) < len(self.keys)
        self.distinct = tuple(dict.fromkeys(self.keys)) if has_repeats else self.keys

    def usable(self, leading: int) -> int:
        """How many of `keys`, from the first, are among so many of the distinct ones."""
        if leading == len(self.distinct):
            return len(self.keys)
        return leading if self.distinct is self.keys else self.keys.index(self.distinct[leading])


def too_large(blocks: int, num_slots: int | None, settings: Settings) -> str:
    """Why a load of so many blocks can never run, or nothing. With None, an engine gives slots."""
    if blocks > settings.max_load_blocks:
        return f"{blocks} blocks are more than max_load_blocks ({settings.max_load_blocks})"
    if num_slots is not None and blocks > num_slots:
        return f"{blocks} blocks can never fit a pool of {num_slots}"
    return ""
