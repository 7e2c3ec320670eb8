"""What one load needs of the place that it fills."""

from collections.abc import Callable, Sequence
from typing import Protocol

from tiering.loading.transfer import Filling, Transfer


class Sink(Protocol):
    """Called on the driver's thread, with at most a turn of keys, except in `ask_for_slots`."""

    # Transfers that this load may join, by key.
    incoming: dict[bytes, Transfer]

    @property
    def is_late(self) -> bool:
        """Whether slots can be had by asking, and waiting for the answer."""

    def has_spare(self, count: int) -> bool:
        """Whether reserving this many slots, and then not filling them, would cost nothing."""

    def pin(self, keys: Sequence[bytes]) -> list[bool]:
        """Which of these need no fetching. They stay so until `release`."""

    def pin_leading(self, keys: Sequence[bytes]) -> int: ...

    def reserve(self, keys: list[bytes], parents: list[bytes | None]) -> Filling | None:
        """Slots that nothing else writes to, for as many of the first keys as it has them for."""

    def ask_for_slots(self, keys: list[bytes], on_answer: Callable[[], None]) -> None:
        """After the answer `reserve` may have more, and `pin` may call more keys unneeded."""

    def load_ended(self) -> None: ...

    def release(self) -> bool:
        """Unpin a turn of keys. True when there are no more."""
