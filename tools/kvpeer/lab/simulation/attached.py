"""An engine that is attached to a node for one prompt. It may freeze, die, or talk nonsense."""

import random
from collections.abc import Callable
from functools import partial
from typing import cast

from kvpeer.contents import block_for
from kvpeer.lab.simulation.engine import Engine
from tiering.host import messages as m
from tiering.host.engine import AttachedEngine

LEASE = 1


class PassingEngine:
    def __init__(
        self, like: Engine, dice: random.Random, pause_s: Callable[[], float], keys: list[bytes]
    ) -> None:
        process, self._id = like.process, like.client.model.id
        self._process, self._pool, self._dice, self._pause_s = process, like.pool, dice, pause_s
        self._engine = AttachedEngine(like.client, lambda event: None)
        found = cast(
            list[int | None], self._engine.handle(m.PinSlots(1, LEASE, keys, leading=False))
        )
        self._read = {key: slot for key, slot in zip(keys, found, strict=True) if slot is not None}
        absent = [key for key in keys if key not in self._read]
        self._slots = cast(list[int], self._engine.handle(m.Take(2, LEASE, len(absent))))
        self._keys = absent[: len(self._slots)]
        self._takings = [self._pool.takings[slot] for slot in self._slots]
        process.note("attaches an engine that fills", self._keys)
        self._write(range(len(self._keys) // 2))
        fate = dice.choice(
            [self._finish, self._finish, self._freeze, self._die, self._store_into_anothers_slot]
        )
        process.later(pause_s(), fate)

    def _write(self, indexes: range) -> None:
        for index in indexes:
            slot = self._slots[index]
            if self._pool.takings.get(slot) is not self._takings[index]:
                self._process.fail(f"an engine wrote to slot {slot}, which is not taken for it")
            self._pool.memory[slot] = block_for(
                self._id + self._keys[index], self._pool.block_bytes
            )
        for key, slot in self._read.items():
            if slot not in self._pool.pin_counts or not self._pool.holds(slot, self._id + key):
                self._process.fail(f"an engine read slot {slot} after it was unpinned")

    def _write_the_rest(self) -> None:
        self._write(range(len(self._keys) // 2, len(self._keys)))

    def _finish(self) -> None:
        self._write_the_rest()
        parents = [None, *self._keys][: len(self._keys)]
        self._engine.handle(m.Commit(3, LEASE, self._keys, parents, self._slots))
        self._engine.handle(m.ReleaseHandle(0, LEASE))

    def _freeze(self) -> None:
        self._process.note("has an engine freeze")
        self._process.later(20 * self._pause_s(), self._finish)

    def _die(self) -> None:
        """Its worker outlives it, and goes on writing."""
        self._process.note("loses an engine")
        self._engine.stop_work()
        self._process.later(self._pause_s(), self._worker_dies)

    def _worker_dies(self) -> None:
        self._write(range(self._dice.randint(0, len(self._keys))))
        self._engine.release_all()

    def _store_into_anothers_slot(self) -> None:
        others = [slot for slot in range(self._pool.num_slots) if slot not in self._slots]
        claim = partial(self._engine.handle, m.Commit(3, LEASE, [b"stray"], [None], others[-1:]))
        try:
            claim()
        except ValueError:
            self._die()
        else:
            self._process.fail("an engine stored into a slot that it had not taken")
