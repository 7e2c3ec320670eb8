"""The tier that an engine embeds: a pool of blocks that it serves to peers and loads from them."""

import atexit
import math
import threading
import uuid
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from p2p.core.layout import Layout
from p2p.core.messages import MAX_KEYS
from p2p.core.reasons import Reason
from p2p.core.requests import Probe
from p2p.core.settings import Settings
from p2p.core.status import Status
from p2p.threaded import ask
from tiering.blocks import Blocks, Buffer, Reservation, checked_keys
from tiering.fleet import RESET_TIMEOUT_S
from tiering.handoff import Offer, Remote
from tiering.keys import Model
from tiering.load import Load, LoadState
from tiering.loader import Loader
from tiering.parts import Parts, assemble
from tiering.results import LookupResult
from tiering.sizes import parse_size
from transports.address import Address


class Tier:
    """Thread-safe. Only `clear`, `close` and a result's own methods wait on the network."""

    def __init__(
        self,
        model: Model | Layout,
        capacity: int | str = "1GiB",
        *,
        parts: Parts | None = None,
        **settings: object,
    ) -> None:
        self.settings = Settings.parse(settings, also_known=["capacity"])
        self.layout = layout = model.layout if isinstance(model, Model) else model
        block_bytes = layout.block_bytes
        if not 0 < block_bytes <= parse_size(capacity):
            raise ValueError(f"a capacity of {capacity} cannot hold a block of {block_bytes} bytes")
        self.num_slots = parse_size(capacity) // block_bytes
        parts = parts or Parts()
        self._pool = pool = parts.pool(self.num_slots, block_bytes)
        block_tokens = layout.fields.get("block_tokens", "")
        self._fleet = assemble(
            parts,
            self.settings,
            pool.memory.data,
            block_bytes,
            lambda: layout,
            int(block_tokens) if block_tokens.isdecimal() else None,
            pool.keys,
        )
        pool.on_stored = self._fleet.discovery.stored
        pool.on_evicted = self._fleet.discovery.evicted
        self._driver = self._fleet.driver
        self._loader = Loader(self._fleet, pool)
        self._closing = threading.Lock()
        self._is_closed = False
        self._driver.start(self._loader)
        atexit.register(self.close)  # NIXL's threads must not outlive the interpreter.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def address(self) -> str:
        """Where peers reach this tier."""
        return self._driver.link.address

    @property
    def memory(self) -> NDArray[np.uint8]:
        """The pool, a row for each slot. Touch only slots that you have pinned or reserved."""
        return self._pool.memory

    # Local blocks

    def put(self, keys: Iterable[bytes], blocks: Iterable[Buffer], start: int = 0) -> int:
        """Copy in the blocks for `keys[start:]`. Returns how many of them, from the first, fit."""
        with self.reserve(keys, start) as reservation:
            reservation.fill(blocks, start)
        return reservation.stored

    def reserve(self, keys: Iterable[bytes], start: int = 0) -> Reservation:
        """Slots for `keys[start:]`, to fill in place inside a `with`."""
        return Reservation(self._pool, checked_keys(keys), start)

    def match(self, keys: Iterable[bytes]) -> int:
        """How many leading blocks are here."""
        return [*self._pool.find(checked_keys(keys)), None].index(None)

    def get(self, keys: Iterable[bytes]) -> Blocks:
        """The leading blocks that are here, pinned."""
        return Blocks(self._pool, checked_keys(keys), later=self._driver.call)

    # Pulls

    def load(
        self,
        keys: Iterable[bytes],
        peer: str | Sequence[str] | None = None,
        timeout_s: float | None = None,
    ) -> Load:
        """Bring `keys` here from `peer`, which is tried first, and from the `peers` setting."""
        hints = [peer] if isinstance(peer, str) else peer or []
        state = self._new_load(keys, timeout_s, self.settings.load_timeout_s)
        state.hints = [str(Address.parse(hint)) for hint in hints]
        return self._start(state)

    def lookup(self, keys: Iterable[bytes], peer: str) -> Future[LookupResult]:
        """Which of `keys` a peer holds. Nothing stays pinned there."""
        keys, peer = checked_keys(keys), str(Address.parse(peer))
        if len(keys) > MAX_KEYS:
            raise ValueError(f"a lookup may have at most {MAX_KEYS} keys")
        answer: Future[LookupResult] = Future()
        answer.set_running_or_notify_cancel()

        def on_end(probe: Probe) -> None:
            hits = list(probe.hits) or [False] * len(probe.keys)
            answer.set_result(LookupResult(hits, probe.reason or Reason.CANCELLED, probe.detail))

        probe = Probe(peer, keys, self._driver.now() + self.settings.load_timeout_s, on_end)
        self._call(partial(self._driver.node.probe, probe))
        return answer

    def record_prefill(self, tokens: int, seconds: float) -> None:
        """Say how long this engine took to prefill, so that pulls that would lose are skipped."""
        if tokens > 0 and 0 < seconds < math.inf:
            self._driver.call(partial(self._fleet.policy.record_prefill, tokens, seconds))

    # Hand-offs

    def offer(self, id: str | None = None) -> Offer:
        """Begin a hand-off, as its producer."""
        return Offer(self._driver, self._pool, uuid.uuid4().hex if id is None else id)

    def claim(
        self,
        remote: Remote,
        keys: Iterable[bytes],
        timeout_s: float | None = None,
        *,
        in_turn: bool = False,
    ) -> Load:
        """Receive a hand-off, before or after it is offered. Its end releases the producer.

        `in_turn` is for one part of a larger hand-off. It queues even if its blocks are here,
        since pinning them could starve an earlier hand-off that its other parts wait behind.
        """
        state = self._new_load(keys, timeout_s, self.settings.handoff_timeout_s)
        state.claim, state.in_turn = remote._claim(), in_turn
        return self._start(state)

    def release(self, remote: Remote) -> None:
        """Tell a producer that its offer will not be claimed. There is no result."""
        self._driver.call(partial(self._loader.release, remote._claim()))

    # The whole tier

    def status(self) -> Status:
        with self._closing:
            if self._is_closed:
                raise ValueError("this tier is closed")
            answer = ask(self._driver, self._loader.status)
        return answer.result()

    def clear(self) -> None:
        """Cancel every load and offer and forget every block. No peer writes here afterwards."""
        done = threading.Event()

        def forget() -> None:
            self._pool.clear()
            done.set()

        self._call(partial(self._loader.reset, forget))
        if not done.wait(RESET_TIMEOUT_S):
            self._pool.clear()  # What is still pinned or in quarantine stays so.

    def close(self) -> None:
        with self._closing:
            self._is_closed = True
        atexit.unregister(self.close)
        self._fleet.close(self._loader.reset)

    def _new_load(
        self, keys: Iterable[bytes], timeout_s: float | None, default_timeout_s: float
    ) -> LoadState:
        timeout_s = default_timeout_s if timeout_s is None else timeout_s
        if not 0 <= timeout_s <= 86_400:
            raise ValueError(f"timeout_s must be between 0 and a day, not {timeout_s}")
        now = self._driver.now()
        return LoadState(checked_keys(keys), now, now + timeout_s)

    def _start(self, state: LoadState) -> Load:
        self._call(partial(self._loader.start, state))
        return Load(self._loader, state)

    def _call(self, action: Callable[[], object]) -> None:
        """For work that someone will wait on, and that a closed tier would never do."""
        with self._closing:
            if self._is_closed:
                raise ValueError("this tier is closed")
            self._driver.call(action)
