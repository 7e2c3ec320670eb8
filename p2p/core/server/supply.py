"""The matcher: which blocks of one server round have been found, and the pins that hold them."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import filterfalse

from p2p.core.effects import NO_ROOM, Context, Find, Unpin
from p2p.core.keyspace import KeySpace

# The pool's owner is asked in batches, so that it never holds an engine's lock for long, and a
# few batches ahead of the writes, so that they do not wait for its next step.
BATCH_KEYS = 256
LOOKAHEAD_KEYS = 32 * BATCH_KEYS


class Supply:
    """A pull finds its blocks at once and a hand-off gradually. Both fill one of these."""

    def __init__(
        self, context: Context, space: KeySpace, pin: bool, on_found: Callable[[], None]
    ) -> None:
        self._context, self._space = context, space
        self._pin = pin
        self._on_found = on_found
        self._unpins: list[Unpin] = []
        self._closed = False
        self.slots: dict[bytes, int] = {}
        self.absent: dict[bytes, None] = {}  # For a hand-off: asked for, and not found so far.
        self.is_handoff = False
        self.lacks_room_for: set[bytes] = set()
        self.unanswered = 0
        self.is_use = True

    def find(self, keys: Sequence[bytes]) -> None:
        missing = list(filterfalse(self.slots.__contains__, keys)) if self.slots else keys
        if self.is_handoff:
            self.absent.update(dict.fromkeys(missing))
        for start in range(0, len(missing), BATCH_KEYS):
            batch = missing[start : start + BATCH_KEYS]
            self.unanswered += 1
            self._context.counts["finds_waiting"] += 1
            reply = partial(self._found, batch)
            self._context.emit(Find(self._space, batch, self._pin, reply, self.is_use))

    def leading(self, keys: Sequence[bytes], start: int) -> int:
        """The end of the run of found keys that begins at `start`."""
        slots, stop = self.slots, len(keys)
        while start < stop and keys[start] in slots:
            start += 1
        return start

    def close(self) -> None:
        """Unpin everything, tails first. The caller knows that no write reads these blocks."""
        self._closed = True
        while self._unpins:
            self._context.call(self._unpins.pop())

    def _found(
        self, keys: Sequence[bytes], slots: Sequence[int | None], unpin: Unpin | None
    ) -> None:
        self.unanswered -= 1
        self._context.counts["finds_waiting"] -= 1
        if unpin:
            self._unpins.append(unpin)
        if self._closed:
            self.close()
            return
        if not self.absent and None not in slots and NO_ROOM not in slots:
            self.slots.update(zip(keys, slots, strict=True))  # type: ignore[arg-type]
            keys = slots = ()
        for key, slot in zip(keys, slots, strict=True):
            if slot == NO_ROOM:
                self.lacks_room_for.add(key)
            elif slot is not None:
                self.slots[key] = slot
                self.absent.pop(key, None)
        self._on_found()
