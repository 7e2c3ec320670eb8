"""How much to have in flight to one client, and in what slices."""

import math

# Each release of the GIL can cost a busy host 5 ms, so slices are large where the link allows.
MAX_IN_FLIGHT_BYTES = 256 << 20
FIRST_BUDGET_BYTES = 1 << 20  # A 100 Mbit/s link moves this in under a tenth of a second.
SLICES_PER_BUDGET = 4  # So that the link stays full while one slice is being replaced.
MAX_WRITES_IN_FLIGHT = 16  # Enough small ones to keep every writer busy.
MAX_SLICE_BLOCKS = 2048  # Posting or committing more would make a step long.

# A round is cut into this many slices or more, so that writing and verifying overlap, unless
# that would make them smaller than is worth a message.
SLICES_PER_ROUND = 8
SMALL_SLICE_BYTES = 1 << 20

# A slice should end well inside the client's stall timeout, so that slow is not taken for dead.
TARGET_SHARE_OF_STALL = 0.2

# The first write to a client also opens a connection. Each writer has its own, so later
# writes are allowed as much extra as the first one took.
FIRST_WRITE_STALLS = 3


class Pace:
    def __init__(self, stall_timeout_s: float) -> None:
        self._stall_timeout_s = stall_timeout_s
        self.patience_s = stall_timeout_s * FIRST_WRITE_STALLS  # For a write that is not moving.
        self._target_s = stall_timeout_s * TARGET_SHARE_OF_STALL
        self._connected_at = math.inf
        self._budget_bytes: float = FIRST_BUDGET_BYTES

    def budget_bytes(self, clients: int) -> int:
        """Clients share the node equally. One that is frozen wastes no more than its share."""
        return int(min(self._budget_bytes, MAX_IN_FLIGHT_BYTES / clients)) or 1

    def slice_blocks(self, budget_bytes: int, round_blocks: int, block_bytes: int) -> int:
        worthwhile = max(round_blocks * block_bytes // SLICES_PER_ROUND, SMALL_SLICE_BYTES)
        slice_bytes = min(budget_bytes // SLICES_PER_BUDGET, worthwhile)
        return max(1, min(slice_bytes // block_bytes, MAX_SLICE_BLOCKS))

    def landed(self, queue_bytes: int, posted_at: float, now: float) -> None:
        """A slice has ended. The queue that it joined was `queue_bytes` long with it."""
        took_s = now - posted_at
        if self._connected_at == math.inf:
            self._connected_at = now
            self.patience_s = min(self.patience_s, self._stall_timeout_s + took_s)
        fits_bytes = queue_bytes * self._target_s / max(took_s, 1e-6)
        if took_s <= self._target_s:
            # A small slice measures latency, not bandwidth, so a quick one never shrinks it.
            grown_bytes = min(fits_bytes, 8 * queue_bytes, MAX_IN_FLIGHT_BYTES)
            self._budget_bytes = max(self._budget_bytes, grown_bytes)
        elif posted_at >= self._connected_at:  # An earlier one timed the connecting, not the link.
            self._budget_bytes = min(self._budget_bytes, fits_bytes)

    def stalled(self) -> None:
        self._budget_bytes = min(self._budget_bytes / 4, FIRST_BUDGET_BYTES)
